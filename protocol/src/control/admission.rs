//! The checks on a node that asks to join: a server must be reachable where it says, and no live node may have the id
//! or the rank that the newcomer wants.

use std::collections::BTreeMap;
use std::time::Duration;

use paramesh_messages::{Endpoint, Error, Registration, Result, ShardId};

use super::roster::Node;

/// A node that sends this many heartbeats while a newcomer waits for its place is alive, and keeps the place.
const BEATS_OF_A_LIVE_RIVAL: u64 = 3;

pub struct Applicant {
    registration: Registration,
    applied_at: Duration,
    /// For each of its shards that has been dialed: the shard that answered there, or why none did.
    answers: BTreeMap<usize, Result<ShardId, String>>,
    /// How many heartbeats each rival had sent when it was first seen.
    rival_beats: BTreeMap<String, u64>,
}

impl Applicant {
    pub fn new(now: Duration, registration: Registration) -> Applicant {
        Applicant { registration, applied_at: now, answers: BTreeMap::new(), rival_beats: BTreeMap::new() }
    }

    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// A shard that restarts while its server waits has a new id.
    pub fn set_shards(&mut self, shards: Vec<Endpoint>) {
        self.registration.shards = shards;
    }

    /// Returns whether the shard at `index` answered at its address.
    pub fn on_probed(&mut self, index: usize, answer: Result<ShardId, String>) -> bool {
        let is_found = self.registration.shards.get(index).is_some_and(|shard| answer == Ok(shard.id));
        self.answers.insert(index, answer);
        is_found
    }

    /// The shards that have yet to answer at their addresses. It fails if there are any after `timeout`.
    pub fn unreached(&self, now: Duration, timeout: Duration) -> Result<Vec<(usize, Endpoint)>> {
        let mut unreached = Vec::new();
        for (index, shard) in self.registration.shards.iter().enumerate() {
            let cause = match self.answers.get(&index) {
                Some(Ok(id)) if *id == shard.id => continue,
                Some(Ok(_)) => "another server answers there",
                Some(Err(cause)) => cause,
                None => "nothing answers",
            };
            if now > self.applied_at + timeout {
                let address = &shard.address;
                return Err(Error::Refused(format!(
                    "the scheduler cannot reach this server at {address}: {cause}; see --advertise"
                )));
            }
            unreached.push((index, shard.clone()));
        }
        Ok(unreached)
    }

    /// Fails once a connected `rival`, which has sent `beats` heartbeats on its link, has shown that it is alive.
    pub fn check_rival(&mut self, rival: &Node, beats: u64) -> Result<()> {
        let first_beats = self.rival_beats.entry(rival.id().into()).or_insert(beats);
        // The count starts again on each new link.
        *first_beats = beats.min(*first_beats);
        if beats < *first_beats + BEATS_OF_A_LIVE_RIVAL {
            return Ok(());
        }
        let what = if rival.id() == self.registration.identity.id { "node id" } else { "rank" };
        let (name, host, pid) = (rival.describe(), &rival.identity.host, rival.identity.pid);
        Err(Error::Refused(format!("this {what} belongs to {name}, which is alive on {host} with pid {pid}")))
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Fixture, SECOND, registration, shard};
    use super::*;

    #[test]
    fn a_server_at_whose_address_another_answers_is_refused_after_the_timeout() {
        let mut applicant = Applicant::new(Duration::ZERO, registration(&Fixture::formed(1, 0).node("server-0")));
        assert!(!applicant.on_probed(0, Ok(shard(5))));
        assert_eq!(applicant.unreached(SECOND, SECOND).unwrap().len(), 1);
        assert!(
            applicant.unreached(2 * SECOND, SECOND).unwrap_err().to_string().contains("another server answers there")
        );
        assert!(applicant.on_probed(0, Ok(shard(0))));
        assert_eq!(applicant.unreached(2 * SECOND, SECOND), Ok(Vec::new()));
    }
}
