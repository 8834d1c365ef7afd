//! The dashboard's recent history: request rates and events, both computed by comparing successive statuses.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{Status, Traffic};

pub const PERIOD: Duration = Duration::from_secs(1);
/// How many samples and events are kept. At either limit, the oldest is dropped.
const MAX_SAMPLES: usize = 300;
const MAX_EVENTS: usize = 200;

#[derive(Default)]
pub struct History {
    last: Option<(f64, Status)>,
    pub samples: VecDeque<Sample>,
    pub events: VecDeque<Event>,
}

/// The pull and push rates over one period. `at` is the end of the period, in seconds since the Unix epoch.
#[derive(Serialize)]
pub struct Sample {
    at: f64,
    pulls: Rate,
    pushes: Rate,
}

#[derive(Serialize)]
struct Rate {
    rows_per_second: f64,
    /// The mean latency, or `None` if no request was answered in the period.
    mean_seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct Event {
    at: f64,
    text: String,
}

impl Rate {
    fn between(old: &Traffic, new: &Traffic, seconds: f64) -> Rate {
        let requests = new.requests.iter().sum::<u64>().saturating_sub(old.requests.iter().sum());
        Rate {
            rows_per_second: new.rows.saturating_sub(old.rows) as f64 / seconds,
            mean_seconds: (requests > 0).then(|| (new.seconds - old.seconds) / requests as f64),
        }
    }
}

impl History {
    pub fn observe(&mut self, now: SystemTime, status: Status) {
        let at = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let (before, old) = self.last.take().unwrap_or((at, Status::default()));
        if at > before {
            let (pulls, pushes) = (
                Rate::between(&old.pulls, &status.pulls, at - before),
                Rate::between(&old.pushes, &status.pushes, at - before),
            );
            self.samples.push_back(Sample { at, pulls, pushes });
        }
        self.events.extend(changes(&old, &status).into_iter().map(|text| Event { at, text }));
        self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
        self.last = Some((at, status));
    }
}

fn changes(old: &Status, new: &Status) -> Vec<String> {
    let mut changes = Vec::new();
    let known: BTreeMap<_, _> = old.nodes.iter().map(|node| (&node.id, node)).collect();
    for node in &new.nodes {
        let change = match known.get(&node.id) {
            None if node.alive => "joined".into(),
            Some(before) if before.pid != node.pid => "was restarted".into(),
            Some(before) if before.attempt < node.attempt => "restarted an actor after a panic".into(),
            Some(before) if before.standing == node.standing => continue,
            _ => format!("is {}", node.standing),
        };
        changes.push(format!("{} {} ({}) {change}", node.role, node.rank, node.id));
    }
    for (these, those, verb) in [(new, old, "created"), (old, new, "dropped")] {
        let only = these.tables.iter().filter(|table| those.tables.iter().all(|other| other.name != table.name));
        changes.extend(only.map(|table| format!("{} {} was {verb}", table.kind, table.name)));
    }
    if let Some(url) = new.checkpoint.as_ref().filter(|_| new.checkpoint != old.checkpoint) {
        changes.push(format!("the newest checkpoint is {url}"));
    }
    if let Some(error) = new.checkpoint_error.as_ref().filter(|_| new.checkpoints_failed > old.checkpoints_failed) {
        changes.push(format!("a checkpoint failed: {error}"));
    }
    changes.extend((new.state != old.state).then(|| format!("the cluster's state is {}", new.state)));
    changes
}
