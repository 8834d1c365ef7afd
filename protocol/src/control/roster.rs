//! Who is, or lately was, in the cluster, and the rules for ranks.
//!
//! The scheduler's state stores these types as JSON, so a field may be added, with a default, but never renamed.

use std::collections::{BTreeMap, BTreeSet};

use paramesh_messages::{Endpoint, Error, Identity, Member, Rank, Registration, Result, Role, check_name};
use serde::{Deserialize, Serialize};

/// Past this many nodes that are present, a new one is refused.
pub const MAX_NODES: usize = 16_384;
/// Past this many that have left, the earliest are forgotten.
const MAX_DEPARTED: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// By id. A new incarnation replaces the old.
    nodes: BTreeMap<String, Node>,
    last_member: Member,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub identity: Identity,
    pub rank: Rank,
    /// Servers are numbered too, which orders all nodes by arrival.
    pub member: Member,
    pub standing: Standing,
    pub shards: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Alive,
    /// A server that has missed its heartbeats. It may come back.
    Silent,
    /// A server whose port refuses connections.
    Dead,
    /// Lost or thrown out, for this reason, and never let back in.
    Evicted(String),
    /// A worker that finished, or a server that handed over.
    Finished,
}

impl Standing {
    pub fn is_present(&self) -> bool {
        matches!(self, Standing::Alive | Standing::Silent)
    }

    /// What to tell a node that can never be part of the cluster again.
    pub fn dismissal(&self) -> Option<Result<()>> {
        match self {
            Standing::Evicted(reason) => Some(Err(Error::Evicted(reason.clone()))),
            Standing::Finished => Some(Ok(())),
            _ => None,
        }
    }
}

impl Node {
    pub fn id(&self) -> &str {
        &self.identity.id
    }

    pub fn is_alive(&self, role: Role) -> bool {
        self.identity.role == role && self.standing == Standing::Alive
    }

    /// Names it in a message.
    pub fn describe(&self) -> String {
        format!("{} {} ({:?})", self.identity.role, self.rank, self.id())
    }
}

impl Roster {
    pub fn get(&self, id: &str) -> Option<&Node> {
        self.nodes.get(id)
    }

    pub fn incarnation(&self, identity: &Identity) -> Option<&Node> {
        self.get(&identity.id).filter(|node| node.identity.incarnation == identity.incarnation)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.values()
    }

    pub fn alive(&self, role: Role) -> impl Iterator<Item = &Node> + Clone {
        self.nodes().filter(move |node| node.is_alive(role))
    }

    /// Records a node, unless that would undo its dismissal. Returns whether it did.
    pub fn put(&mut self, node: Node) -> bool {
        if self.incarnation(&node.identity).is_some_and(|known| known.standing.dismissal().is_some()) {
            return false;
        }
        self.last_member = self.last_member.max(node.member);
        self.nodes.insert(node.id().into(), node);
        let departed = self.nodes().filter(|node| !node.standing.is_present());
        if departed.clone().count() > MAX_DEPARTED {
            let earliest = departed.min_by_key(|node| node.member).map(|node| node.id().to_owned());
            earliest.map(|id| self.nodes.remove(&id));
        }
        true
    }

    /// The live nodes that have the id or the rank that `registration` wants.
    pub fn rivals(&self, registration: &Registration) -> impl Iterator<Item = &Node> {
        let Registration { identity, claimed_rank, .. } = registration;
        let same_rank = |node: &Node| node.identity.role == identity.role && Some(node.rank) == *claimed_rank;
        self.nodes()
            .filter(move |node| node.standing == Standing::Alive && (node.id() == identity.id || same_rank(node)))
    }

    /// Gives a newcomer that has no rivals its rank: the one it claims, else the one that its id had, else the lowest
    /// that a lost node left, else the lowest that is free.
    pub fn admit(&self, registration: &Registration) -> Result<Node> {
        let Registration { identity, claimed_rank, shards, .. } = registration.clone();
        check_name("node id", &identity.id)?;
        if self.nodes().filter(|node| node.standing.is_present()).count() >= MAX_NODES {
            return Err(Error::Refused(format!("the cluster already has {MAX_NODES} nodes")));
        }
        let peers = self.nodes().filter(|node| node.identity.role == identity.role);
        let others = peers.clone().filter(|node| node.standing.is_present() && node.id() != identity.id);
        let taken: BTreeSet<_> = others.map(|node| node.rank).collect();
        let free = |rank: &Rank| !taken.contains(rank);
        let known = peers.clone().find(|node| node.id() == identity.id).map(|node| node.rank).filter(free);
        // A rank whose last holder finished is not one that was lost.
        let mut last_holders: Vec<_> = peers.collect();
        last_holders.sort_by_key(|node| (node.rank, std::cmp::Reverse(node.member)));
        last_holders.dedup_by_key(|node| node.rank);
        let lost =
            last_holders.iter().filter(|node| node.standing != Standing::Finished).map(|node| node.rank).find(free);
        let unused = |rank: &Rank| last_holders.binary_search_by_key(rank, |node| node.rank).is_err();
        let rank =
            claimed_rank.or(known).or(lost).or_else(|| (0..).map(Rank).find(unused)).expect("ranks do not run out");
        Ok(Node { identity, rank, member: Member(self.last_member.0 + 1), standing: Standing::Alive, shards })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(roster: &mut Roster, id: &str, claimed_rank: Option<u32>) -> u32 {
        let incarnation = uuid::Uuid::from_u128(roster.last_member.0.into());
        let identity = Identity { id: id.into(), incarnation, role: Role::Worker, ..Identity::default() };
        let claimed_rank = claimed_rank.map(Rank);
        let node = roster
            .admit(&Registration { identity, job: None, cluster: None, claimed_rank, shards: Vec::new() })
            .unwrap();
        roster.put(node.clone());
        node.rank.0
    }

    fn end(roster: &mut Roster, id: &str, standing: Standing) {
        roster.put(Node { standing, ..roster.get(id).unwrap().clone() });
    }

    #[test]
    fn ranks_go_by_claim_then_id_then_loss_then_order() {
        let mut roster = Roster::default();
        assert_eq!(
            [("a", None), ("b", Some(2)), ("c", None), ("d", None)].map(|(id, rank)| join(&mut roster, id, rank)),
            [0, 2, 1, 3]
        );
        end(&mut roster, "a", Standing::Finished);
        end(&mut roster, "b", Standing::Evicted(String::new()));
        end(&mut roster, "d", Standing::Evicted(String::new()));
        assert_eq!(["d", "e", "f"].map(|id| join(&mut roster, id, None)), [3, 2, 4]);
    }

    #[test]
    fn a_dismissed_incarnation_stays_dismissed() {
        let mut roster = Roster::default();
        join(&mut roster, "a", None);
        end(&mut roster, "a", Standing::Finished);
        end(&mut roster, "a", Standing::Alive);
        assert_eq!(roster.get("a").unwrap().standing, Standing::Finished);
    }
}
