//! What an actor is doing, kept where another thread can read it while the actor is stuck.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use paramesh_messages::{Message, Request};
use tokio::time::Instant;

use crate::Event;

#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Option<Latest>>>);

/// The actor's latest message, when it began on that, and whether it is still at it.
type Latest = (&'static str, Instant, bool);

/// Marks the actor as idle again when dropped.
pub(crate) struct Busy(Activity);

impl Activity {
    /// `handler` names the message, unless it has come over a link.
    pub(crate) fn begin(&self, handler: &'static str, message: &dyn Any) -> Busy {
        let name = match message.downcast_ref() {
            Some(Event::Message(_, Message::ToShard { request, .. })) => match request {
                Request::Ping => "ping",
                Request::Write(_) => "write",
                Request::Read(_) => "read",
                Request::Cancel { .. } => "cancel",
                Request::Replicate(_) => "replicate",
            },
            Some(Event::Message(_, Message::FromShard(_))) => "reply",
            Some(Event::Message(_, Message::ToScheduler(_))) => "upcall",
            Some(Event::Message(_, Message::ToNode(_))) => "notice",
            Some(Event::Message(_, Message::View(_) | Message::ViewChange(_) | Message::WantView)) => "view",
            Some(Event::Closed(..)) => "closed link",
            None => handler.strip_prefix("on_").unwrap_or(handler),
        };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((name, Instant::now(), true));
        Busy(self.clone())
    }

    /// The latest message, its age, and whether the actor is still at it.
    pub fn latest(&self) -> Option<(&'static str, Duration, bool)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).map(|(name, since, busy)| (name, since.elapsed(), busy))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some((.., busy)) = &mut *self.0.0.lock().unwrap_or_else(PoisonError::into_inner) {
            *busy = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_actor_is_busy_with_a_message_until_its_handler_ends() {
        let activity = Activity::default();
        let seen = || activity.latest().map(|(name, _, busy)| (name, busy));
        let busy = activity.begin("on_report", &());
        assert_eq!(seen(), Some(("report", true)));
        drop(busy);
        assert_eq!(seen(), Some(("report", false)));
    }
}
