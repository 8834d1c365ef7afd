//! Data leases: each piece of a named set goes to some worker, and to another if that one is lost.

use paramesh_formats::checkpoint::StoredLeaseSet;
use paramesh_messages::{Answer, Error, Member, Result, Step, check_name};
use serde::{Deserialize, Serialize};

use crate::probe::{Branch, reached};

/// Past this many sets, the oldest that is finished is forgotten.
const MAX_SETS: usize = 4096;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Leases(Vec<Set>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Set {
    name: String,
    count: u64,
    /// The first piece that has never been given out.
    next: u64,
    /// Pieces whose workers were lost.
    returned: Vec<u64>,
    held: Vec<(Member, u64)>,
    /// The workers that were told to wait, and have not come back.
    #[serde(default)]
    resting: Vec<Member>,
    /// The highest clock at which a piece was done.
    #[serde(default)]
    clock: Step,
}

impl Set {
    fn is_finished(&self) -> bool {
        self.next == self.count && self.returned.is_empty() && self.held.is_empty()
    }

    /// Marks `done` as done, and gives `member` its next piece. Asking again gives the same one.
    ///
    /// Workers end with different clocks. All go on from the same one, once none is resting, so that no step passes
    /// one by and none waits for steps that never come.
    pub fn take(&mut self, member: Member, done: Option<u64>, clock: Step) -> Option<Answer> {
        self.resting.retain(|&resting| resting != member);
        if let Some(at) = self.held.iter().position(|&(holder, _)| holder == member) {
            if Some(self.held[at].1) != done {
                return Some(Answer::Piece(self.held[at].1));
            }
            self.held.remove(at);
            self.clock = self.clock.max(clock);
        }
        let piece = match self.returned.pop() {
            Some(piece) => piece,
            None if self.next < self.count => {
                self.next += 1;
                self.next - 1
            }
            None if self.held.is_empty() => return self.resting.is_empty().then_some(Answer::AllDone(self.clock)),
            None => {
                self.resting.push(member);
                return Some(Answer::Busy);
            }
        };
        self.held.push((member, piece));
        Some(Answer::Piece(piece))
    }

    /// The answer for a resting worker, once there is a piece for it or all are done.
    pub fn wake(&self) -> Option<Answer> {
        (!self.returned.is_empty() || self.held.is_empty()).then_some(Answer::Done)
    }
}

impl Leases {
    /// The set of that name, which is made if there is none.
    pub fn set(&mut self, name: &str, count: u64) -> Result<&mut Set> {
        check_name("lease name", name)?;
        if self.0.iter().all(|set| set.name != name) {
            if self.0.len() >= MAX_SETS {
                let finished = self.0.iter().position(Set::is_finished);
                self.0.remove(
                    finished.ok_or_else(|| Error::Refused(format!("{MAX_SETS} sets of leases are unfinished")))?,
                );
            }
            self.0.push(Set {
                name: name.into(),
                count,
                next: 0,
                returned: Vec::new(),
                held: Vec::new(),
                resting: Vec::new(),
                clock: 0,
            });
        }
        let set = self.0.iter_mut().rfind(|set| set.name == name).expect("it is there by now");
        if set.count != count {
            return Err(Error::Refused(format!("the leases {name:?} have {} pieces, not {count}", set.count)));
        }
        Ok(set)
    }

    /// Takes back the pieces of the workers that are `gone`.
    pub fn reclaim(&mut self, gone: impl Fn(Member) -> bool) {
        for set in &mut self.0 {
            set.resting.retain(|&member| !gone(member));
            for (_, piece) in set.held.extract_if(.., |(member, _)| gone(*member)) {
                reached(Branch::LeaseReturned);
                set.returned.push(piece);
            }
        }
    }

    /// What a checkpoint records. Pieces that are held now are not done, and will be given out again after a restore.
    pub fn to_stored(&self) -> Vec<StoredLeaseSet> {
        let stored = |set: &Set| StoredLeaseSet {
            name: set.name.clone(),
            count: set.count,
            next: set.next,
            returned: set.returned.iter().copied().chain(set.held.iter().map(|&(_, piece)| piece)).collect(),
            clock: set.clock,
            ..StoredLeaseSet::default()
        };
        self.0.iter().map(stored).collect()
    }

    pub fn from_stored(stored: Vec<StoredLeaseSet>) -> Leases {
        let set = |StoredLeaseSet { name, count, next, returned, held, resting, clock }| Set {
            name,
            count,
            next,
            returned,
            held,
            resting,
            clock,
        };
        Leases(stored.into_iter().map(set).collect())
    }

    /// The workers that the others of a set wait for.
    pub fn holders(&self, name: &str) -> impl Iterator<Item = Member> {
        let awaited = |set: &Set| {
            if set.held.is_empty() { set.resting.clone() } else { set.held.iter().map(|held| held.0).collect() }
        };
        self.0.iter().filter(move |set| set.name == name).flat_map(awaited)
    }
}
