//! Scaling steps: who is joining or leaving, whether that is allowed, and when it is over. Placement does the moving.

use paramesh_messages::{Error, Health, Member, Result, Role, list};
use paramesh_protocol::control::{Node, Scaling, Standing};
use paramesh_protocol::probe::{Branch, reached};

use super::cluster::Cluster;

impl Cluster {
    /// The live servers that are not leaving.
    pub(super) fn staying(&self) -> impl Iterator<Item = &Node> + Clone {
        self.state.roster.alive(Role::Server).filter(|node| !self.state.draining.contains_key(&node.member))
    }

    pub(super) fn announced(&self) -> Option<u32> {
        if let Some(Scaling::Out { to, .. }) = self.state.scaling { to } else { None }
    }

    fn begin_scaling(&mut self, scaling: Scaling) {
        self.state.scaling = Some(scaling);
        self.state.view.generation += 1;
    }

    pub(super) fn on_new_server(&mut self, node: &Node) {
        if !self.state.view.partitions.is_empty() && self.state.scaling.is_none() {
            self.begin_scaling(Scaling::Out { to: None, after: Member(node.member.0 - 1) });
        }
    }

    fn check_can_scale(&self) -> Result<()> {
        match self.announced() {
            _ if self.state.view.partitions.is_empty() => Err(Error::Refused("the cluster is still starting".into())),
            Some(to) => Err(Error::Refused(format!("a scale-out to {to} servers is still waiting for them"))),
            None => Ok(()),
        }
    }

    pub(super) fn scale_out(&mut self, to: u32) -> Result<()> {
        let present = self.staying().count() as u32;
        if self.announced() == Some(to) || self.announced().is_none() && present == to {
            return Ok(());
        }
        self.check_can_scale()?;
        if to < present {
            return Err(Error::Refused(format!("there are {present} servers already; `scale-in` removes servers")));
        }
        if to as usize > paramesh_protocol::control::MAX_NODES {
            return Err(Error::Refused(format!(
                "a cluster may have {} nodes, not {to}",
                paramesh_protocol::control::MAX_NODES
            )));
        }
        let after = self.state.roster.nodes().map(|node| node.member).max().unwrap_or_default();
        self.announced_at = self.now;
        self.begin_scaling(Scaling::Out { to: Some(to), after });
        Ok(())
    }

    pub(super) fn roll_back(&mut self) -> Result<()> {
        match self.state.scaling {
            Some(Scaling::RollBack) => {}
            Some(Scaling::Out { after, .. }) => {
                reached(Branch::ScaleOutRolledBack);
                let newcomers: Vec<_> =
                    self.staying().map(|node| node.member).filter(|&member| member > after).collect();
                self.state.draining.extend(newcomers.into_iter().map(|member| (member, false)));
                self.begin_scaling(Scaling::RollBack);
            }
            _ => return Err(Error::Refused("no scale-out is in progress".into())),
        }
        Ok(())
    }

    fn find(&self, id: &str) -> Result<Node> {
        let known = || {
            list(
                self.state
                    .roster
                    .nodes()
                    .filter(|node| node.standing.is_present())
                    .map(|node| format!("{:?}", node.id())),
            )
        };
        self.state
            .roster
            .get(id)
            .cloned()
            .ok_or_else(|| Error::Refused(format!("there is no node {id:?}; there are {}", known())))
    }

    pub(super) fn scale_in(&mut self, ids: &[String]) -> Result<()> {
        let mut leaving = ids.iter().map(|id| self.find(id)).collect::<Result<Vec<_>>>()?;
        if let Some(worker) = leaving.iter().find(|node| node.identity.role != Role::Server) {
            return Err(Error::Refused(format!("{} is not a server; `evict` removes a worker", worker.describe())));
        }
        leaving.retain(|node| node.standing.is_present() && !self.state.draining.contains_key(&node.member));
        if leaving.is_empty() {
            return Ok(());
        }
        self.check_can_scale()?;
        let left = self.staying().filter(|node| leaving.iter().all(|other| other.member != node.member));
        let (count, replicas) = (left.clone().count(), self.options.replicas as usize);
        if count < replicas {
            return Err(Error::Refused(format!("each copy needs a server: {replicas} must stay, and {count} would")));
        }
        // Each shard gets an equal share.
        let (bytes, shards) = (
            self.reports().map(|report| report.bytes).sum::<u64>(),
            left.clone().map(|node| node.shards.len() as u64).sum::<u64>(),
        );
        for node in left {
            let needed = bytes / shards.max(1) * node.shards.len() as u64;
            if let Some(limit) = node.identity.memory_limit_bytes.filter(|&limit| needed > limit) {
                return Err(Error::Refused(format!(
                    "{} would need {needed} bytes, and its memory limit is {limit}",
                    node.describe()
                )));
            }
        }
        self.state.draining.extend(leaving.iter().map(|node| (node.member, false)));
        self.begin_scaling(Scaling::In);
        Ok(())
    }

    /// The server stops whatever the answer, so fewer copies than wanted are better than waiting.
    pub(super) fn drain(&mut self, server: Member) {
        if self.state.draining.insert(server, true).is_some() {
            return;
        }
        let (staying, replicas) = (self.staying().count(), self.options.replicas as usize);
        if staying < replicas {
            tracing::warn!(
                "a server is stopping, which leaves {staying} for {replicas} copies of each row; start another"
            );
        }
        if self.announced().is_none() {
            self.begin_scaling(Scaling::In);
        }
    }

    pub(super) fn evict(&mut self, id: &str) -> Result<()> {
        let (node, view) = (self.find(id)?, &self.state.view);
        let is_its = |shard| view.shard(shard).is_some_and(|shard| shard.node == id && shard.health == Health::Up);
        let last = view.partitions.iter().filter(|placement| {
            placement.copies.iter().any(|copy| is_its(copy.shard))
                && placement.copies.iter().all(|copy| is_its(copy.shard) || view.health(copy.shard) != Health::Up)
        });
        match last.count() {
            0 => self.dismiss(&node, Standing::Evicted(format!("{} was evicted by an operator", node.describe()))),
            count => {
                let server = node.describe();
                return Err(Error::Refused(format!(
                    "{server} has the only working copy of {count} partitions; `scale-in` moves them first"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn follow_scaling(&mut self) {
        let staying = self.staying().count();
        if let Some(Scaling::Out { to: announced @ Some(_), .. }) = &mut self.state.scaling {
            if Some(staying as u32) >= *announced {
                *announced = None;
            } else if self.now > self.announced_at + self.options.formation_timeout {
                tracing::warn!(
                    "the announced servers did not all come within {:?}; rolling back",
                    self.options.formation_timeout
                );
                let _ = self.roll_back();
            }
        }
        if staying < self.options.replicas as usize && self.state.draining.values().any(|stopping| !stopping) {
            tracing::warn!("too few servers would be left, so those that were leaving stay");
            self.state.draining.retain(|_, stopping| *stopping);
        }
        for member in Vec::from_iter(self.state.draining.keys().copied()) {
            let node =
                self.state.roster.nodes().find(|node| node.member == member && node.standing.is_present()).cloned();
            let holds = |node: &Node| {
                let mut holders = self.state.view.partitions.iter().flat_map(|placement| placement.holders());
                holders.any(|holder| node.shards.iter().any(|shard| shard.id == holder.shard))
            };
            if let Some(node) = &node.as_ref().filter(|node| !holds(node)) {
                tracing::info!("{} has handed over", node.describe());
                self.dismiss(node, Standing::Finished);
            } else if node.is_some() {
                continue;
            }
            self.state.draining.remove(&member);
        }
        if (self.state.scaling.is_some() || self.wounded) && self.moving() == 0 {
            if self.announced().is_none() && self.state.draining.is_empty() && self.all_registered() {
                self.state.scaling = None;
            }
            self.wounded &= self.under_replicated() > 0 || !self.vacancies.is_empty();
        }
    }
}
