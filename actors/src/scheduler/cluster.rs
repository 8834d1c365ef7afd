//! The scheduler's rules, as a plain struct: it is handed events and the time, and returns what to do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use paramesh_messages::{
    Config, Epoch, Error, Health, Heartbeat, Notice, Rank, Result, Role, Settings, ShardId, ShardInfo, ShardReport, mix,
};
use paramesh_protocol::control::{Node, Standing};
use paramesh_protocol::probe::{Branch, reached};
use uuid::Uuid;

use super::asks::Pending;
use super::checkpoints::Checkpoints;
use super::operations::Operation;
use super::placement::Target;
use super::status::Tally;
use super::{Options, State};
use crate::Link;

pub struct Cluster {
    pub options: Options,
    /// With all changes, saved or not. Its epoch is that of the last view that was handed over to be saved.
    pub state: State,
    pub now: Duration,
    pub attempt: u32,
    /// Each node's last heartbeat, and when it came.
    pub heard: BTreeMap<String, (Heartbeat, Duration)>,
    /// Whether some node has yet to register with this restarted scheduler.
    pub recovering: bool,
    pub pending: Vec<Pending>,
    pub target: Target,
    /// Since when each empty seat has been awaited.
    pub vacancies: BTreeMap<Rank, Duration>,
    /// Since when the announced servers have been awaited.
    pub announced_at: Duration,
    /// Whether a node was lost, and has not been made up for.
    pub wounded: bool,
    pub checkpoints: Checkpoints,
    pub tally: Tally,
    /// What shards have sent to new copies since the latest moves began.
    pub moved_bytes: u64,
    random: u64,
    pub effects: Vec<Effect>,
}

pub enum Effect {
    /// Sent once the present state is saved.
    Say(Link, Notice),
    SayAtOnce(Link, Notice),
    Dismiss(Node),
    Operate(Operation),
}

impl Cluster {
    /// Goes on from `saved`, unless that cluster has ended.
    pub fn open(options: Options, saved: Option<State>, random: [u64; 2], attempt: u32) -> Result<Cluster> {
        let saved = saved.filter(|state| state.view.ended.is_none());
        let recovering = saved.is_some();
        let mut state = saved.unwrap_or_else(|| {
            let mut state = State { job: options.job.clone(), ..State::default() };
            state.view.cluster = Uuid::from_u64_pair(random[0], random[1]);
            let seats = options.vacant_seats();
            state.view.config = Arc::new(Config { seats, ..Config::default() });
            state
        });
        if state.job != options.job {
            return Err(Error::Refused(format!("the saved state is of job {:?}, not {:?}", state.job, options.job)));
        }
        let Options { workers, heartbeat_timeout, step_timeout, .. } = options;
        state.view.settings = Settings { workers, heartbeat_timeout, step_timeout };
        state.schedule = options.schedule.clone().or(state.schedule);
        if recovering {
            reached(Branch::SchedulerRecovered);
            tracing::info!("going on with cluster {} from epoch {}", state.view.cluster, state.view.epoch);
            state.view.generation += 1;
            // Whoever asked for a save or a restore asks again.
            state.view.restore = None;
            Arc::make_mut(&mut state.view.config).save = None;
        }
        Ok(Cluster {
            checkpoints: Checkpoints::new(options.resume && state.view.partitions.is_empty()),
            options,
            state,
            now: Duration::ZERO,
            attempt,
            heard: BTreeMap::new(),
            recovering,
            pending: Vec::new(),
            target: Target::default(),
            vacancies: BTreeMap::new(),
            announced_at: Duration::ZERO,
            wounded: false,
            tally: Tally::default(),
            moved_bytes: 0,
            random: random[0],
            effects: Vec::new(),
        })
    }

    /// The epoch that the changes being made now will have.
    pub fn epoch(&self) -> Epoch {
        self.state.view.epoch.next()
    }

    pub fn random(&mut self) -> u64 {
        self.random = mix(self.random.wrapping_add(1));
        self.random
    }

    pub fn config(&mut self) -> &mut Config {
        Arc::make_mut(&mut self.state.view.config)
    }

    /// Gives the changes since `saved` their epoch, and returns whether there are any.
    pub fn propose(&mut self, saved: Option<&State>) -> bool {
        let epoch = self.epoch();
        if saved.is_none_or(|saved| saved.view.config != self.state.view.config) {
            self.config().version = epoch;
        }
        if saved.is_none_or(|saved| saved.view != self.state.view) {
            self.state.view.epoch = epoch;
        }
        saved != Some(&self.state)
    }

    pub fn end(&mut self, result: Result<()>) {
        if self.state.view.ended.is_none() {
            tracing::info!("the job has ended");
            self.state.view.ended = Some(result);
            // Nodes that exit from now on are not lost.
            let nodes = self.state.roster.nodes().filter(|node| node.standing.is_present());
            self.effects
                .extend(nodes.map(|node| Effect::Dismiss(Node { standing: Standing::Finished, ..node.clone() })));
        }
    }

    pub fn change(&mut self, node: Node) {
        let old = self.state.roster.get(node.id()).cloned();
        let succeeds = self.state.roster.nodes().any(|other| {
            other.id() == node.id() || (other.identity.role, other.rank) == (node.identity.role, node.rank)
        });
        if !self.state.roster.put(node.clone()) {
            return;
        }
        let known = old.as_ref().is_some_and(|old| old.member == node.member);
        self.tally.restarts += u64::from(succeeds && !known);
        if (!known || !node.standing.is_present())
            && let Some((last, _)) = self.heard.remove(node.id())
        {
            self.tally.keep(&last);
        }
        self.wounded |= !matches!(node.standing, Standing::Alive | Standing::Finished);
        match node.identity.role {
            Role::Worker => self.seat(&node),
            _ if old.is_none_or(|old| old.standing == Standing::Finished) => self.on_new_server(&node),
            _ => {}
        }
    }

    pub fn dismiss(&mut self, node: &Node, standing: Standing) {
        let node = Node { standing, ..node.clone() };
        self.effects.push(Effect::Dismiss(node.clone()));
        self.change(node);
    }

    /// Returns whether the heartbeat calls for a look now, rather than at the next tick.
    pub fn hear(&mut self, id: String, heartbeat: Heartbeat) -> bool {
        let born = self.state.view.born;
        if heartbeat.reports.iter().any(|report| report.trained && report.born == born) {
            (self.state.trained, self.state.restored) = (true, None);
        }
        let earlier = self.heard.get(&id).into_iter().flat_map(|(earlier, _)| &earlier.reports);
        for (earlier, later) in earlier.zip(&heartbeat.reports).filter(|(one, other)| one.shard == other.shard) {
            self.moved_bytes += later.moved_bytes.saturating_sub(earlier.moved_bytes);
        }
        let urgent = heartbeat.urgent && !heartbeat.reports.is_empty();
        self.heard.insert(id, (heartbeat, self.now));
        urgent
    }

    /// Whether the node has registered in the present generation.
    pub fn is_registered(&self, node: &Node) -> bool {
        self.heard.get(node.id()).is_some_and(|(heartbeat, _)| heartbeat.generation == self.state.view.generation)
    }

    pub fn all_registered(&self) -> bool {
        self.state.roster.nodes().filter(|node| node.standing == Standing::Alive).all(|node| self.is_registered(node))
    }

    /// The last reports of the working shards, about the present partitions.
    pub fn reports(&self) -> impl Iterator<Item = &ShardReport> {
        let view = &self.state.view;
        let reports = self.heard.values().flat_map(|(heartbeat, _)| &heartbeat.reports);
        reports.filter(|report| report.born == view.born && view.health(report.shard) == Health::Up)
    }

    /// Whether a shard has been heard from so lately that it cannot have gone silent together with one that timed out.
    pub fn is_fresh(&self, shard: ShardId) -> bool {
        let info = self.state.view.shard(shard).filter(|info| info.health == Health::Up);
        let heard = info.and_then(|info| self.heard.get(&info.node));
        heard.is_some_and(|(_, at)| self.now <= *at + self.options.heartbeat_timeout / 2)
    }

    pub fn reconcile(&mut self, now: Duration) -> Vec<Effect> {
        self.now = now;
        if self.state.view.ended.is_none() {
            self.recovering &= !self.all_registered();
            self.list_shards();
            self.check_formation();
            self.check_seats();
            self.follow_checkpoints();
            self.place();
            self.follow_scaling();
            self.answer_pending();
            self.start_if_due();
        }
        std::mem::take(&mut self.effects)
    }

    /// Puts in the view the servers' shards, and those that are gone but still hold a partition's last copy.
    fn list_shards(&mut self) {
        let State { view, roster, draining, .. } = &mut self.state;
        let mut shards = BTreeMap::new();
        for node in roster.nodes().filter(|node| node.standing.is_present()) {
            for shard in &node.shards {
                let health = if node.standing == Standing::Silent || shard.stuck { Health::Silent } else { Health::Up };
                let (id, address, draining) = (shard.id, shard.address.clone(), draining.contains_key(&node.member));
                shards.insert(id, ShardInfo { id, node: node.id().into(), address, health, draining });
            }
        }
        for old in &view.shards {
            if !shards.contains_key(&old.id)
                && view.partitions.iter().any(|placement| placement.holder(old.id).is_some())
            {
                shards.insert(old.id, ShardInfo { health: Health::Gone, ..old.clone() });
            }
        }
        view.shards = shards.into_values().collect();
    }

    /// Says who the cluster is still waiting for at its start.
    pub fn missing(&self) -> Option<String> {
        let Options { servers, workers, .. } = self.options;
        let view = &self.state.view;
        let present =
            if view.partitions.is_empty() { self.state.roster.alive(Role::Server).count() } else { servers as usize };
        let vacant = view.config.seats.iter().filter(|seat| seat.member.is_none()).map(|seat| seat.rank);
        let (servers_missing, workers_missing) = ((servers as usize).saturating_sub(present), vacant.clone().count());
        let missing = [
            (servers_missing > 0).then(|| format!("{servers_missing} of {servers} servers")),
            (workers_missing > 0)
                .then(|| format!("{workers_missing} of {workers} workers (rank {})", paramesh_messages::list(vacant))),
        ];
        Some(missing.into_iter().flatten().collect::<Vec<_>>().join(" and ")).filter(|missing| !missing.is_empty())
    }

    fn check_formation(&mut self) {
        if self.state.view.formed {
            return;
        }
        let timeout = self.options.formation_timeout;
        match self.missing() {
            Some(missing) if self.now > timeout => {
                self.end(Err(Error::Timeout(format!(
                    "the cluster did not form within {timeout:?}: {missing} never came"
                ))));
            }
            None if !self.state.view.partitions.is_empty() => {
                tracing::info!("the cluster is ready");
                self.state.view.formed = true;
            }
            _ => {}
        }
    }
}
