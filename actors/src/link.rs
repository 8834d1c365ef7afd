//! Links: ordered, two-way streams of messages that may break at any time.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actix::Recipient;
use paramesh_messages::Message;
use paramesh_protocol::LinkId;
use tokio::sync::{Notify, mpsc};

use crate::Envelope;

/// An actor's end of a link. Sending never waits: each protocol above bounds what it has unanswered.
#[derive(Clone)]
pub struct Link(Arc<Ends>);

struct Ends {
    id: u64,
    peer: String,
    sender: mpsc::UnboundedSender<Option<Message>>,
    closing: Notify,
}

/// The transport's end of a link. `None` asks it to close.
pub type Outbox = mpsc::UnboundedReceiver<Option<Message>>;

/// Where a transport delivers.
pub type Inbox = Recipient<Envelope<Event>>;

pub enum Event {
    Message(Link, Message),
    /// The last event of a link, whichever end closed it.
    Closed(Link, Closure),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Closure {
    /// Nothing listens at the address.
    Refused,
    /// The other end can never be talked to.
    Incompatible(String),
    /// One of the two ends has run out of something that a connection needs.
    Shortage(String),
    Broken(String),
}

impl Link {
    pub fn new(peer: String) -> (Link, Outbox) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (sender, outbox) = mpsc::unbounded_channel();
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        (Link(Arc::new(Ends { id, peer, sender, closing: Notify::new() })), outbox)
    }

    /// Grows with the order in which links were made. Its value differs from run to run.
    pub fn id(&self) -> LinkId {
        LinkId(self.0.id)
    }

    pub fn peer(&self) -> &str {
        &self.0.peer
    }

    /// A message for a closed link is dropped.
    pub fn send(&self, message: impl Into<Message>) {
        let _ = self.0.sender.send(Some(message.into()));
    }

    /// Closes the link once what was sent has gone out.
    pub fn close(&self) {
        let _ = self.0.sender.send(None);
        self.0.closing.notify_one();
    }

    /// Tells the transport that the link is closed, even if it is stuck on what was sent before.
    pub async fn closing(&self) {
        self.0.closing.notified().await;
    }
}

impl PartialEq for Link {
    fn eq(&self, other: &Link) -> bool {
        self.id() == other.id()
    }
}

/// A link that closes with its owner, so that a restarted actor leaves none open.
pub(crate) struct OwnedLink(pub Link);

impl std::ops::Deref for OwnedLink {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl Drop for OwnedLink {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Display for Closure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Closure::Refused => f.write_str("connection refused"),
            Closure::Incompatible(reason) | Closure::Shortage(reason) | Closure::Broken(reason) => f.write_str(reason),
        }
    }
}
