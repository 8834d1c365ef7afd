//! Barriers: the calls that all workers make together, to meet, to save, to resume or to restore.
//!
//! A worker numbers its barrier calls, and repeats an unanswered one on each new link. The last barrier's numbers and
//! result are part of the saved state, so a repeat gets the same answer even from a restarted scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use paramesh_messages::{Answer, CheckpointInfo, Error, Member, Purpose, Rank, Result, list};

use super::effect::{Action, Effect};
use super::facts::Facts;
use super::operation::Operation;
use super::question::{Asker, Question};
use super::state::{State, update};
use crate::LinkId;

pub struct Barriers {
    /// At most one for each link.
    arrivals: Vec<Arrival>,
    /// The workers of the barrier whose save or restore is running, each with the number of its call.
    in_progress: Option<BTreeMap<Member, u64>>,
    /// The same for the last barrier that ended, and its result.
    passed: BTreeMap<Member, u64>,
    last_result: Option<Result<Option<CheckpointInfo>>>,
}

struct Arrival {
    question: Question,
    rank: Rank,
    member: Member,
    number: u64,
    purpose: Purpose,
    timeout: Option<Duration>,
    /// For a resume: whether storage has a checkpoint, once that is known.
    found: Option<Result<bool>>,
}

/// What a barrier needs to know of the checkpoints.
#[derive(Clone, Copy, Default)]
pub struct CheckpointFacts {
    /// Whether a save or a restore is running.
    pub is_busy: bool,
    /// Whether training has changed the model since it was created or restored. A resume then loads nothing.
    pub is_trained: bool,
}

impl Arrival {
    fn is_in(&self, calls: &BTreeMap<Member, u64>) -> bool {
        calls.get(&self.member) == Some(&self.number)
    }

    fn is_resume(&self) -> bool {
        matches!(self.purpose, Purpose::Resume { .. })
    }
}

impl Barriers {
    pub fn new(state: &State) -> Barriers {
        let (passed, last_result) = (state.passed.clone(), state.last_barrier.clone());
        Barriers { arrivals: Vec::new(), in_progress: None, passed, last_result }
    }

    pub fn store(&self, state: &mut State) {
        update(&mut state.passed, &self.passed);
        update(&mut state.last_barrier, &self.last_result);
    }

    /// A call takes the place of any earlier one on its link, which its caller has given up on.
    pub fn arrive(
        &mut self,
        question: Question,
        number: u64,
        purpose: Purpose,
        timeout: Option<Duration>,
        checkpoints: CheckpointFacts,
    ) -> Vec<Effect> {
        let asker = question.asker;
        let (rank, member) = match question.worker() {
            Ok(worker) => worker,
            Err(error) => return vec![Effect::answer(asker, Err(error))],
        };
        let look = match &purpose {
            Purpose::Resume { url } if !checkpoints.is_trained => Some(Operation::Look { asker, url: url.clone() }),
            _ => None,
        };
        self.forget(asker.link);
        self.arrivals.push(Arrival { question, rank, member, number, purpose, timeout, found: None });
        look.map(|look| Effect::Act(Action::Start(look))).into_iter().collect()
    }

    pub fn forget(&mut self, link: LinkId) {
        self.arrivals.retain(|arrival| arrival.question.asker.link != link);
    }

    /// Storage has answered whether there is a checkpoint for a resume.
    pub fn on_found(&mut self, asker: Asker, found: Result<bool>) {
        if let Some(arrival) = self.arrivals.iter_mut().find(|arrival| arrival.question.asker == asker) {
            arrival.found = Some(found);
        }
    }

    /// Ends the barrier that is in progress. The next poll answers its workers.
    pub fn conclude(&mut self, result: Result<Option<CheckpointInfo>>) {
        (self.passed, self.last_result) = (self.in_progress.take().unwrap_or_default(), Some(result));
    }

    /// The calls that count for the next barrier. A resume counts only if there is something to load.
    fn waiting(&self, checkpoints: CheckpointFacts) -> impl Iterator<Item = &Arrival> {
        let counts =
            move |arrival: &Arrival| !arrival.is_resume() || arrival.found == Some(Ok(true)) && !checkpoints.is_trained;
        self.arrivals.iter().filter(move |arrival| !arrival.is_in(&self.passed) && counts(arrival))
    }

    /// The ranks that the next barrier waits for. There are none if nobody is at it.
    pub fn missing(&self, facts: Facts<'_>, checkpoints: CheckpointFacts) -> Vec<Rank> {
        let arrived: BTreeSet<_> = self.waiting(checkpoints).map(|arrival| arrival.rank).collect();
        let ranks = facts.view.config.seats.iter().map(|seat| seat.rank);
        ranks.filter(|rank| !arrived.is_empty() && !arrived.contains(rank)).collect()
    }

    pub fn poll(&mut self, facts: Facts<'_>, checkpoints: CheckpointFacts) -> Vec<Effect> {
        self.arrivals.retain(|arrival| facts.is_seated(arrival.rank, arrival.member));
        let missing = self.missing(facts, checkpoints);
        let mut effects = Vec::new();
        if missing.is_empty() && self.in_progress.is_none() {
            effects.extend(self.begin(facts, checkpoints));
        }
        for arrival in std::mem::take(&mut self.arrivals) {
            match self.answer(facts, checkpoints, &arrival, &missing).transpose() {
                Some(result) => effects.push(Effect::answer(arrival.question.asker, result)),
                None => self.arrivals.push(arrival),
            }
        }
        effects
    }

    /// Begins the barrier at which all workers are, unless it needs storage and has to wait for that.
    fn begin(&mut self, facts: Facts<'_>, checkpoints: CheckpointFacts) -> Option<Effect> {
        let purpose = self.waiting(checkpoints).next()?.purpose.clone();
        let needs_storage = !matches!(purpose, Purpose::Meet(_));
        if needs_storage && checkpoints.is_busy {
            return None;
        }
        self.in_progress = Some(self.arrivals.iter().map(|arrival| (arrival.member, arrival.number)).collect());
        match agreed_states(self.waiting(checkpoints))
            .and_then(|states| facts.options.check_states(&states).map(|()| states))
        {
            Ok(states) if needs_storage => return Some(Effect::BarrierReached(purpose, states)),
            result => self.conclude(result.map(|_| None)),
        }
        None
    }

    fn answer(
        &self,
        facts: Facts<'_>,
        checkpoints: CheckpointFacts,
        arrival: &Arrival,
        missing: &[Rank],
    ) -> Result<Option<Answer>> {
        if arrival.is_in(&self.passed) {
            return Ok(Some(Answer::Passed(self.last_result.clone().unwrap_or(Ok(None)))));
        }
        if self.in_progress.as_ref().is_some_and(|calls| arrival.is_in(calls)) {
            return Ok(None);
        }
        if arrival.is_resume() && (checkpoints.is_trained || arrival.found.clone().transpose()? == Some(false)) {
            return Ok(Some(Answer::Done));
        }
        if !missing.is_empty() {
            let timeout = arrival.timeout.unwrap_or(facts.options.step_timeout);
            arrival
                .question
                .check_deadline(facts.now, timeout, || format!("worker {} to reach the barrier", list(missing)))?;
        }
        Ok(None)
    }
}

/// What the workers at a barrier want saved. It fails if they disagree on the barrier's purpose, or one brings an error.
fn agreed_states<'a>(arrivals: impl Iterator<Item = &'a Arrival>) -> Result<BTreeMap<Rank, String>> {
    let describe = |purpose: &Purpose| match purpose {
        Purpose::Meet(_) => "barrier()".to_owned(),
        Purpose::Save { url, .. } => format!("save({url:?})"),
        Purpose::Resume { url } => format!("resume({url:?})"),
        Purpose::Restore { url, force } => format!("restore({url:?}, force={force})"),
    };
    let (mut first, mut states) = (None, BTreeMap::new());
    for Arrival { rank, purpose, .. } in arrivals {
        let call = describe(purpose);
        let (first_rank, expected) = first.get_or_insert_with(|| (rank, call.clone()));
        match purpose {
            _ if call != *expected => {
                return Err(Error::Refused(format!(
                    "worker {first_rank} called {expected}, but worker {rank} called {call}"
                )));
            }
            Purpose::Meet(Some(error)) => return Err(error.clone()),
            Purpose::Save { state, .. } => states.extend(state.clone().map(|state| (*rank, state))),
            _ => {}
        }
    }
    Ok(states)
}

#[cfg(test)]
mod tests {
    use paramesh_messages::Ask;

    use super::super::testing::{Fixture, SECOND, answers};
    use super::*;

    const IDLE: CheckpointFacts = CheckpointFacts { is_busy: false, is_trained: true };
    const PASSED: Result<Answer> = Ok(Answer::Passed(Ok(None)));

    fn arrive(
        barriers: &mut Barriers,
        cluster: &Fixture,
        rank: u32,
        purpose: Purpose,
        checkpoints: CheckpointFacts,
    ) -> Vec<Effect> {
        let ask = Ask::Barrier { number: 1, purpose: purpose.clone(), timeout: Some(SECOND) };
        barriers.arrive(cluster.question(rank, ask), 1, purpose, Some(SECOND), checkpoints);
        barriers.poll(cluster.facts(), checkpoints)
    }

    fn save(state: &str) -> Purpose {
        Purpose::Save { url: "url".into(), state: Some(state.into()) }
    }

    #[test]
    fn a_barrier_passes_when_all_have_come_and_a_restarted_scheduler_answers_a_repeat_alike() {
        let (cluster, mut state) = (Fixture::formed(1, 2), State::default());
        let mut barriers = Barriers::new(&state);
        assert!(arrive(&mut barriers, &cluster, 0, Purpose::Meet(None), IDLE).is_empty());
        assert_eq!(answers(&arrive(&mut barriers, &cluster, 1, Purpose::Meet(None), IDLE)), [PASSED, PASSED]);
        barriers.store(&mut state);
        assert_eq!(answers(&arrive(&mut Barriers::new(&state), &cluster, 0, Purpose::Meet(None), IDLE)), [PASSED]);
    }

    #[test]
    fn a_call_that_times_out_names_the_missing_worker() {
        let (mut cluster, mut barriers) = (Fixture::formed(1, 2), Barriers::new(&State::default()));
        arrive(&mut barriers, &cluster, 0, Purpose::Meet(None), IDLE);
        cluster.now += 2 * SECOND;
        let error = Error::Timeout("waited 2.0s for worker 1 to reach the barrier".into());
        assert_eq!(answers(&barriers.poll(cluster.facts(), IDLE)), [Err(error)]);
    }

    #[test]
    fn a_save_waits_for_a_running_one_and_is_answered_when_it_has_ended() {
        let (cluster, mut barriers) = (Fixture::formed(1, 2), Barriers::new(&State::default()));
        let busy = CheckpointFacts { is_busy: true, ..IDLE };
        assert!([0, 1].iter().all(|&rank| arrive(&mut barriers, &cluster, rank, save("mine"), busy).is_empty()));
        assert!(
            matches!(&barriers.poll(cluster.facts(), IDLE)[..], [Effect::BarrierReached(_, states)] if states.len() == 2)
        );
        assert!(barriers.poll(cluster.facts(), busy).is_empty());
        barriers.conclude(Ok(None));
        assert_eq!(answers(&barriers.poll(cluster.facts(), IDLE)), [PASSED, PASSED]);
    }

    #[test]
    fn workers_that_came_for_different_purposes_are_all_refused() {
        let (cluster, mut barriers) = (Fixture::formed(1, 2), Barriers::new(&State::default()));
        arrive(&mut barriers, &cluster, 0, Purpose::Meet(None), IDLE);
        let error = Error::Refused("worker 0 called barrier(), but worker 1 called save(\"url\")".into());
        assert_eq!(
            answers(&arrive(&mut barriers, &cluster, 1, save(""), IDLE)),
            vec![Ok(Answer::Passed(Err(error))); 2]
        );
    }
}
