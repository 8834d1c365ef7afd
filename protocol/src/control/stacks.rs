//! Passes an operator's request for stacks on to a node's agent, and the node's answer back.

use std::time::Duration;

use paramesh_messages::{Error, Identity, Result, Role, Stacks, list};

use super::question::Asker;
use crate::LinkId;

/// This is longer than an agent takes to read its threads.
const TIMEOUT: Duration = Duration::from_secs(12);
/// Past this many requests at once, more are refused (BOUND).
const MAX_REQUESTS: usize = 64;

#[derive(Default)]
pub struct StackRequests(Vec<StackRequest>);

struct StackRequest {
    asker: Asker,
    /// The link and the id of the node that is to answer.
    link: LinkId,
    node: String,
    deadline: Duration,
}

#[derive(Debug, PartialEq)]
pub enum StacksEffect {
    AskNode(LinkId),
    /// The scheduler's own stacks are wanted.
    AnswerWithOwn(Asker),
    Answer(Asker, Result<Stacks>),
}

impl StackRequests {
    /// Requests for one node that overlap share its answer.
    pub fn ask<'a>(
        &mut self,
        now: Duration,
        asker: Asker,
        node: String,
        connected: impl Iterator<Item = (LinkId, &'a Identity)> + Clone,
    ) -> Option<StacksEffect> {
        let refuse = |reason| Some(StacksEffect::Answer(asker, Err(Error::Refused(reason))));
        let nodes = connected.filter(|(_, identity)| identity.role != Role::Observer);
        match nodes.clone().find(|(_, identity)| identity.id == node) {
            None if node == "scheduler" => Some(StacksEffect::AnswerWithOwn(asker)),
            None => {
                let ids = ["scheduler"].into_iter().chain(nodes.map(|(_, identity)| &*identity.id));
                refuse(format!("no node {node:?} is connected; there are {}", list(ids.map(|id| format!("{id:?}")))))
            }
            Some(_) if self.0.len() >= MAX_REQUESTS => {
                refuse(format!("{MAX_REQUESTS} requests for stacks are waiting"))
            }
            Some((link, _)) => {
                let is_first = self.0.iter().all(|request| request.link != link);
                self.0.push(StackRequest { asker, link, node, deadline: now + TIMEOUT });
                is_first.then_some(StacksEffect::AskNode(link))
            }
        }
    }

    pub fn on_stacks(&mut self, from: LinkId, stacks: &Stacks) -> Vec<StacksEffect> {
        let answered = self.0.extract_if(.., |request| request.link == from);
        answered.map(|request| StacksEffect::Answer(request.asker, Ok(stacks.clone()))).collect()
    }

    pub fn on_tick(&mut self, now: Duration, is_connected: impl Fn(LinkId) -> bool) -> Vec<StacksEffect> {
        let over = self.0.extract_if(.., |request| now > request.deadline || !is_connected(request.link));
        let fail = |StackRequest { asker, node, .. }| {
            let cause = format!("{node:?} did not send its stacks: its whole process is paused, cut off or gone");
            StacksEffect::Answer(asker, Err(Error::Timeout(cause)))
        };
        over.map(fail).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_requests_ask_the_node_once_and_each_ends_with_its_answer_or_its_deadline() {
        let (mut requests, server) =
            (StackRequests::default(), Identity { id: "server".into(), ..Identity::default() });
        let [first, second] = [1, 2].map(|id| Asker { link: LinkId(0), id });
        let mut ask = |now, asker| requests.ask(now, asker, "server".into(), [(LinkId(7), &server)].into_iter());
        assert_eq!([ask(Duration::ZERO, first), ask(TIMEOUT, second)], [Some(StacksEffect::AskNode(LinkId(7))), None]);
        assert!(
            matches!(requests.on_tick(2 * TIMEOUT, |_| true)[..], [StacksEffect::Answer(asker, Err(_))] if asker == first)
        );
        assert_eq!(
            requests.on_stacks(LinkId(7), &Stacks::default()),
            [StacksEffect::Answer(second, Ok(Stacks::default()))]
        );
    }
}
