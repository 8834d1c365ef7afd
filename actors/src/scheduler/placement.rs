//! Taking each partition, one safe step at a time, from where its copies are to where the planner wants them.
//! Failover, repair and rebalancing are all this one loop.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use paramesh_messages::{Epoch, Health, Holder, PartitionId, Placement, Role, ShardId};
use paramesh_protocol::control::Node;
use paramesh_protocol::control::planner::{Planner, Site};
use paramesh_protocol::probe::{Branch, Bug, planted, reached};

use super::cluster::Cluster;

/// The copies that one shard may be sending, or receiving, at a time.
const MOVES_PER_SHARD: usize = 4;
/// A broken link is tried again after this many heartbeat timeouts.
const BAN_TIMEOUTS: u32 = 10;
/// A link that is tried again is trusted once it has been in use for this many, in which a complaint would have come.
const DOUBT_TIMEOUTS: u32 = 2;

#[derive(Default)]
pub struct Target {
    /// What the plan was made from.
    planner: Planner,
    born: Epoch,
    /// The shards of each partition, the primary first.
    plan: Vec<Vec<ShardId>>,
    /// Until when a shard is kept apart from one that it complained of.
    pub bans: BTreeMap<(ShardId, ShardId), Duration>,
    /// Until when a link that was banned, in both orders, is in doubt.
    doubts: BTreeMap<(ShardId, ShardId), Duration>,
}

/// The shards that say now that they cannot reach another, each with the epoch in which it said so.
type Complaints = BTreeMap<(ShardId, ShardId), Epoch>;

/// From a plan's primary to each of its backups.
fn links(plan: &[ShardId]) -> impl Iterator<Item = (ShardId, ShardId)> {
    plan.iter().skip(1).map(|&backup| (plan[0], backup))
}

fn shards(holders: impl Iterator<Item = Holder>) -> Vec<ShardId> {
    holders.map(|holder| holder.shard).collect()
}

impl Cluster {
    fn planner(&self) -> Planner {
        let mut servers: Vec<_> = self.state.roster.alive(Role::Server).collect();
        servers.retain(|node| !self.state.draining.contains_key(&node.member));
        servers.sort_by_key(|node| node.member);
        let (mut sites, mut hosts) = (Vec::new(), BTreeMap::new());
        for (server, node) in servers.iter().enumerate() {
            let host = *hosts.entry(&node.identity.host).or_insert(server);
            sites.extend(node.shards.iter().filter(|shard| !shard.stuck).map(|shard| Site {
                shard: shard.id,
                server,
                host,
            }));
        }
        Planner {
            sites,
            bans: self.target.bans.keys().flat_map(|&(one, other)| [(one, other), (other, one)]).collect(),
            replicas: self.options.replicas as usize,
        }
    }

    /// Places `count` new partitions, if there is any shard to take them.
    pub(super) fn fresh_placement(&self, count: usize) -> Option<Vec<Placement>> {
        let epoch = self.epoch();
        let placement = |shards: Vec<ShardId>| {
            let copies: Vec<_> = shards.into_iter().map(|shard| Holder { shard, since: epoch }).collect();
            (!copies.is_empty()).then_some(Placement { term: epoch, copies, joining: None })
        };
        self.planner().plan(&vec![Vec::new(); count]).into_iter().map(placement).collect()
    }

    /// The servers that are at their memory limit.
    pub(super) fn full_servers(&self) -> impl Iterator<Item = &Node> {
        self.state.roster.alive(Role::Server).filter(|node| {
            let reports = self.heard.get(node.id()).into_iter().flat_map(|(heartbeat, _)| &heartbeat.reports);
            node.identity
                .memory_limit_bytes
                .is_some_and(|limit| reports.map(|report| report.bytes).sum::<u64>() >= limit)
        })
    }

    pub(super) fn has_first_servers(&self) -> bool {
        self.state.roster.alive(Role::Server).count() >= self.options.servers as usize
    }

    /// The partitions that are not where the plan wants them.
    pub(super) fn moving(&self) -> usize {
        let pairs = self.state.view.partitions.iter().zip(&self.target.plan);
        let astray = |(placement, plan): &(&Placement, &Vec<ShardId>)| {
            !plan.is_empty()
                && !self.state.view.is_lost(placement)
                && !placement.holders().map(|holder| holder.shard).eq(plan.iter().copied())
                || placement.joining.is_some()
        };
        pairs.filter(astray).count()
    }

    pub(super) fn place(&mut self) {
        if self.state.view.partitions.is_empty() {
            if !self.has_first_servers() || self.checkpoints.is_resuming() {
                return;
            }
            let Some(partitions) = self.fresh_placement(self.options.partitions as usize) else { return };
            (self.state.view.born, self.state.view.partitions) = (self.epoch(), partitions);
        }
        let complaints = self.complaints();
        self.update_bans(&complaints);
        let filled: BTreeSet<_> = self
            .reports()
            .flat_map(|report| &report.filled)
            .map(|&(id, holder)| (id, holder.shard, holder.since))
            .collect();
        let was_still = self.state.view.partitions.iter().all(|placement| placement.joining.is_none());
        let (mut partitions, mut dropped) = (std::mem::take(&mut self.state.view.partitions), false);
        for (id, placement) in PartitionId::all(partitions.len()).zip(&mut partitions) {
            let holders = placement.holders().count();
            self.drop_failed(placement, &complaints);
            dropped |= placement.holders().count() < holders;
            if let Some(holder) = placement.joining.take_if(|holder| filled.contains(&(id, holder.shard, holder.since)))
            {
                placement.copies.push(holder);
            }
        }

        let (planner, born) = (self.planner(), self.state.view.born);
        if dropped || (&planner, born) != (&self.target.planner, self.target.born) {
            let current: Vec<_> = partitions.iter().map(|placement| shards(placement.holders())).collect();
            (self.target.plan, self.target.planner, self.target.born) = (planner.plan(&current), planner, born);
            if was_still {
                self.moved_bytes = 0;
            }
        }
        self.update_doubts(&partitions);
        let mut busy = BTreeMap::<ShardId, usize>::new();
        let is_patient = |node: &&Node| self.state.draining.get(&node.member) == Some(&false);
        let patient = self.state.roster.alive(Role::Server).filter(is_patient).flat_map(|node| &node.shards);
        let patient = patient.map(|shard| shard.id).collect();
        for (placement, plan) in partitions.iter_mut().zip(&self.target.plan) {
            self.hand_over(placement, plan, &patient);
            if let Some(joining) = placement.joining {
                [placement.primary(), joining.shard].into_iter().for_each(|shard| *busy.entry(shard).or_default() += 1);
            }
        }
        // More rows could get a full server killed, and its copies lost too.
        let full: BTreeSet<_> = self.full_servers().flat_map(|node| &node.shards).map(|shard| shard.id).collect();
        // Partitions that lack a copy go first.
        for repair in [true, false] {
            for (placement, plan) in partitions.iter_mut().zip(&self.target.plan) {
                if placement.joining.is_none() && repair == (placement.copies.len() < plan.len()) {
                    placement.joining = self.next_copy(placement, plan, &full, &mut busy);
                }
            }
        }
        self.state.view.partitions = partitions;
    }

    fn complaints(&self) -> Complaints {
        let all = self
            .reports()
            .flat_map(|report| report.unreachable.iter().map(|&other| ((report.shard, other), report.epoch)));
        // If either is silent to the scheduler too, it is the shard that has failed, and not the link.
        all.filter(|&((one, other), _)| self.is_fresh(one) && self.is_fresh(other)).collect()
    }

    fn update_bans(&mut self, complaints: &Complaints) {
        let (now, until) = (self.now, self.now + BAN_TIMEOUTS * self.options.heartbeat_timeout);
        for &(one, other) in complaints.keys() {
            if self.target.bans.insert((one, other), until).is_none() {
                reached(Branch::LinkBanned);
                let view = &self.state.view;
                tracing::warn!(
                    "{} cannot reach {}; keeping their copies apart",
                    view.describe(one),
                    view.describe(other)
                );
            }
        }
        self.target.bans.retain(|_, until| now < *until);
    }

    /// A doubt lasts while its link is banned, or is planned for a partition that does not use it yet.
    fn update_doubts(&mut self, partitions: &[Placement]) {
        let (now, until) = (self.now, self.now + DOUBT_TIMEOUTS * self.options.heartbeat_timeout);
        let Target { planner, plan, doubts, .. } = &mut self.target;
        doubts.extend(planner.bans.iter().map(|&link| (link, until)));
        for (placement, plan) in partitions.iter().zip(&*plan) {
            if !placement.copies.iter().map(|copy| &copy.shard).take(plan.len()).eq(plan) {
                links(plan).for_each(|link| _ = doubts.entry(link).and_modify(|end| *end = until));
            }
        }
        doubts.retain(|_, until| now < *until);
    }

    /// Removes the copies that have failed. The last that might come back is never removed (KEPT).
    fn drop_failed(&self, placement: &mut Placement, complaints: &Complaints) {
        let (view, primary) = (&self.state.view, placement.primary());
        let health = |holder: &Holder| view.health(holder.shard);
        if placement.holders().all(|holder| health(&holder) == Health::Up) && self.target.bans.is_empty() {
            return;
        }
        if let Some(holder) =
            placement.joining.take_if(|_| planted(Bug::PromoteUnfinishedCopy) && view.health(primary) != Health::Up)
        {
            placement.copies.insert(0, holder);
        }
        if placement.copies.iter().any(|copy| self.is_fresh(copy.shard)) {
            placement.copies.retain(|copy| health(copy) == Health::Up);
        } else if !view.is_lost(placement) {
            placement.copies.retain(|copy| health(copy) != Health::Gone);
        }
        if placement.primary() != primary {
            reached(Branch::Failover);
            placement.term = self.epoch();
        } else {
            // Only a primary that complains loses a backup. One that is complained of may be the one that is stuck, and
            // one that has not complained since it was promoted may be dead.
            let term = placement.term;
            placement.copies.retain(|copy| complaints.get(&(primary, copy.shard)).is_none_or(|&epoch| epoch < term));
        }
        let cut_off = |holder: &Holder| self.target.bans.contains_key(&(primary, holder.shard));
        let orphaned = placement.primary() != primary || view.health(primary) != Health::Up;
        if placement.joining.take_if(|holder| orphaned || health(holder) != Health::Up || cut_off(holder)).is_some() {
            reached(Branch::UnfinishedCopyDropped);
        }
    }

    /// Once every planned copy is complete, drops the others and changes the primary.
    ///
    /// The `patient` shards, which are leaving but need not stop, keep their copies while the plan has too few, or
    /// relies on a link that is in doubt.
    fn hand_over(&self, placement: &mut Placement, plan: &[ShardId], patient: &BTreeSet<ShardId>) {
        placement.joining.take_if(|holder| !plan.contains(&holder.shard));
        if plan.is_empty() {
            return;
        }
        let is_sound = plan.len() >= self.options.replicas as usize
            && links(plan).all(|link| !self.target.doubts.contains_key(&link));
        let held = placement.copies.iter().map(|copy| copy.shard);
        let wanted = plan.iter().copied().chain(held.clone().filter(|shard| !is_sound && patient.contains(shard)));
        if held.eq(wanted.clone()) {
            return;
        }
        let complete =
            |shard: ShardId| placement.copies.iter().copied().find(|copy| copy.shard == shard && self.is_fresh(shard));
        let Some(copies) = wanted.map(complete).collect::<Option<Vec<_>>>() else { return };
        if plan[0] != placement.primary() {
            // A new primary would make the checkpoint start again.
            if self.state.view.config.save.is_some() {
                return;
            }
            reached(Branch::Handover);
            placement.term = self.epoch();
        }
        placement.copies = copies;
    }

    fn next_copy(
        &self,
        placement: &Placement,
        plan: &[ShardId],
        full: &BTreeSet<ShardId>,
        busy: &mut BTreeMap<ShardId, usize>,
    ) -> Option<Holder> {
        let primary = placement.primary();
        let has_room = |shard: ShardId| busy.get(&shard).is_none_or(|&moves| moves < MOVES_PER_SHARD);
        let wanted = |&&shard: &&ShardId| {
            placement.holder(shard).is_none()
                && has_room(shard)
                && !full.contains(&shard)
                && !self.target.planner.bans.contains(&(primary, shard))
        };
        let &shard =
            plan.iter().find(wanted).filter(|_| has_room(primary) && self.state.view.health(primary) == Health::Up)?;
        [primary, shard].into_iter().for_each(|shard| *busy.entry(shard).or_default() += 1);
        Some(Holder { shard, since: self.epoch() })
    }
}
