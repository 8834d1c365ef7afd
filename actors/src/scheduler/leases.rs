//! Data leases: each piece of a named set goes to some worker, and to another if that one is lost.

use paramesh_messages::{Answer, Error, Member, Result, check_name};
use serde::{Deserialize, Serialize};

use crate::probe::{Branch, reached};

/// Past this many sets, the oldest that is finished is forgotten.
const MAX_SETS: usize = 4096;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Leases(Vec<Set>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Set {
    name: String,
    count: u64,
    /// The first piece that has never been given out.
    next: u64,
    /// Pieces whose workers were lost.
    returned: Vec<u64>,
    held: Vec<(Member, u64)>,
}

impl Set {
    fn is_finished(&self) -> bool {
        self.next == self.count && self.returned.is_empty() && self.held.is_empty()
    }
}

impl Leases {
    /// Marks `done` as done, and gives `member` its next piece. Asking again gives the same one.
    pub fn take(&mut self, member: Member, name: &str, count: u64, done: Option<u64>) -> Result<Answer> {
        let set = self.set(name, count)?;
        set.held.retain(|&(holder, piece)| (holder, Some(piece)) != (member, done));
        if let Some(&(_, piece)) = set.held.iter().find(|(holder, _)| *holder == member) {
            return Ok(Answer::Piece(piece));
        }
        let piece = match set.returned.pop() {
            Some(piece) => piece,
            None if set.next < count => {
                set.next += 1;
                set.next - 1
            }
            None if set.held.is_empty() => return Ok(Answer::Done),
            None => return Ok(Answer::Busy),
        };
        set.held.push((member, piece));
        Ok(Answer::Piece(piece))
    }

    fn set(&mut self, name: &str, count: u64) -> Result<&mut Set> {
        check_name("lease name", name)?;
        if self.0.iter().all(|set| set.name != name) {
            if self.0.len() >= MAX_SETS {
                let finished = self.0.iter().position(Set::is_finished);
                self.0.remove(
                    finished.ok_or_else(|| Error::Refused(format!("{MAX_SETS} sets of leases are unfinished")))?,
                );
            }
            self.0.push(Set { name: name.into(), count, next: 0, returned: Vec::new(), held: Vec::new() });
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
            for (_, piece) in set.held.extract_if(.., |(member, _)| gone(*member)) {
                reached(Branch::LeaseReturned);
                set.returned.push(piece);
            }
        }
    }

    pub fn holders(&self, name: &str) -> impl Iterator<Item = Member> {
        self.0.iter().filter(move |set| set.name == name).flat_map(|set| &set.held).map(|(member, _)| *member)
    }
}
