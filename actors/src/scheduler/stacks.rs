//! Passing a request for stacks on to a node's agent, and its answer back.

use std::time::Duration;

use actix::{AsyncContext, Context};
use paramesh_messages::{Answer, Error, Notice, Result, Role, Stacks, list};

use super::Scheduler;
use crate::Link;

/// Longer than an agent takes to read its threads.
const TIMEOUT: Duration = Duration::from_secs(12);
/// Past this many at once, more are refused.
const MAX_INQUIRIES: usize = 64;

pub struct Inquiry {
    asker: Link,
    id: u64,
    /// The link of the node that is to answer, and its id.
    node: (paramesh_protocol::LinkId, String),
    deadline: Duration,
}

fn answer(asker: &Link, id: u64, result: Result<Stacks>) {
    asker.send(Notice::Answer { id, result: result.map(|stacks| Answer::Stacks(Box::new(stacks))) });
}

impl Scheduler {
    pub(super) fn ask_for_stacks(&mut self, asker: Link, id: u64, node: String, context: &mut Context<Self>) {
        let nodes = self.listeners.values().filter(|listener| listener.identity.role != Role::Observer);
        match nodes.clone().find(|listener| listener.identity.id == node) {
            None if node == "scheduler" => {
                let stacks = self.base.world.stacks();
                context.spawn(actix::fut::wrap_future(async move { answer(&asker, id, Ok(stacks.await)) }));
            }
            None => {
                let known = list(
                    ["scheduler"].into_iter().chain(nodes.map(|node| &*node.identity.id)).map(|id| format!("{id:?}")),
                );
                answer(&asker, id, Err(Error::Refused(format!("no node {node:?} is connected; there are {known}"))));
            }
            Some(_) if self.inquiries.len() >= MAX_INQUIRIES => {
                answer(&asker, id, Err(Error::Refused(format!("{MAX_INQUIRIES} requests for stacks are waiting"))));
            }
            Some(listener) => {
                let (link, deadline) = (listener.link.id(), self.base.now + TIMEOUT);
                if self.inquiries.iter().all(|inquiry| inquiry.node.0 != link) {
                    listener.link.send(Notice::WantStacks);
                }
                self.inquiries.push(Inquiry { asker, id, node: (link, node), deadline });
            }
        }
    }

    pub(super) fn on_stacks(&mut self, from: &Link, stacks: &Stacks) {
        for Inquiry { asker, id, .. } in self.inquiries.extract_if(.., |inquiry| inquiry.node.0 == from.id()) {
            answer(&asker, id, Ok(stacks.clone()));
        }
    }

    pub(super) fn check_inquiries(&mut self) {
        let is_over =
            |inquiry: &mut Inquiry| self.base.now > inquiry.deadline || !self.listeners.contains_key(&inquiry.node.0);
        for Inquiry { asker, id, node: (_, node), .. } in self.inquiries.extract_if(.., is_over) {
            let cause = format!("{node:?} did not send its stacks: its whole process is paused, cut off or gone");
            answer(&asker, id, Err(Error::Timeout(cause)));
        }
    }
}
