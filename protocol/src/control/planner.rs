//! Where the copies of each partition belong: a pure function of where they are and of the shards that there are.
//!
//! In order of importance: copies are on different servers, and on different hosts where there are any; shards hold
//! equally many copies; few copies move; shards are primary of equally many.

use std::collections::{BTreeSet, VecDeque};

use paramesh_messages::ShardId;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Site {
    pub shard: ShardId,
    pub server: usize,
    pub host: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Planner {
    pub sites: Vec<Site>,
    /// Pairs of shards, in both orders, that are given no new partition to share. What they share already stays: one
    /// of them may be dead, and then the other's copy is the last (KEPT).
    pub bans: BTreeSet<(ShardId, ShardId)>,
    pub replicas: usize,
}

struct Draft<'a> {
    planner: &'a Planner,
    /// The sites of each partition.
    sets: Vec<Vec<usize>>,
    /// The partitions of each site. Those that have yet to be copied there come last, because moving them is free.
    held: Vec<Vec<usize>>,
}

impl Planner {
    /// `current` and the result list each partition's shards, the primary first.
    pub fn plan(&self, current: &[Vec<ShardId>]) -> Vec<Vec<ShardId>> {
        let distinct = |key: fn(&Site) -> usize| self.sites.iter().map(key).collect::<BTreeSet<_>>().len();
        let (copies, hosts) = (self.replicas.min(distinct(|site| site.server)), distinct(|site| site.host));
        let site_of: std::collections::BTreeMap<_, _> = self.sites.iter().map(|site| site.shard).zip(0..).collect();
        let mut layout =
            Draft { planner: self, sets: vec![Vec::new(); current.len()], held: vec![Vec::new(); self.sites.len()] };
        // At most this many of a partition's copies have to share a host with an earlier one.
        let spare = copies.saturating_sub(hosts);
        for (partition, shards) in current.iter().enumerate() {
            for &site in shards.iter().filter_map(|shard| site_of.get(shard)) {
                let set = &layout.sets[partition];
                if set.len() < copies
                    && set.iter().all(|&other| self.sites[other].server != self.sites[site].server)
                    && layout.crowding(set.iter().chain([&site])) <= spare
                {
                    layout.add(partition, site);
                }
            }
        }
        for partition in 0..current.len() {
            while layout.sets[partition].len() < copies {
                let set = &layout.sets[partition];
                let cost = |site: &usize| {
                    // Among equals, a different one for each partition, so that a server's backups are spread over the others.
                    let turn = paramesh_messages::mix((partition as u64) << 32 | *site as u64);
                    (layout.crowding(set.iter().chain([site])), layout.held[*site].len(), turn)
                };
                let Some(site) = (0..self.sites.len()).filter(|&site| layout.fits(site, set.iter())).min_by_key(cost)
                else {
                    break;
                };
                layout.add(partition, site);
            }
        }
        layout.even_out_copies();
        layout.even_out_primaries();
        layout.sets.iter().map(|set| set.iter().map(|&site| self.sites[site].shard).collect()).collect()
    }
}

impl Draft<'_> {
    fn add(&mut self, partition: usize, site: usize) {
        self.sets[partition].push(site);
        self.held[site].push(partition);
    }

    fn fits<'a>(&self, site: usize, mut others: impl Iterator<Item = &'a usize>) -> bool {
        let (sites, bans) = (&self.planner.sites, &self.planner.bans);
        others.all(|&other| {
            sites[other].server != sites[site].server && !bans.contains(&(sites[other].shard, sites[site].shard))
        })
    }

    /// How many of `set` share a host with an earlier one.
    fn crowding<'a>(&self, set: impl Iterator<Item = &'a usize> + Clone) -> usize {
        let hosts = set.map(|&site| self.planner.sites[site].host);
        hosts.clone().enumerate().filter(|&(at, host)| hosts.clone().take(at).any(|earlier| earlier == host)).count()
    }

    fn even_out_copies(&mut self) {
        let mut givers: Vec<usize> = (0..self.held.len()).collect();
        let mut takers = givers.clone();
        while let Some(place) = (0..givers.len()).max_by_key(|&place| self.held[givers[place]].len()) {
            let from = givers[place];
            takers.sort_by_key(|&site| self.held[site].len());
            let mut lighter = takers.iter().take_while(|&&to| self.held[to].len() + 1 < self.held[from].len());
            let found = lighter.find_map(|&to| {
                let movable = |&partition: &usize| {
                    let others = self.sets[partition].iter().filter(|&&site| site != from);
                    self.fits(to, others.clone())
                        && self.crowding(others.chain([&to])) <= self.crowding(self.sets[partition].iter())
                };
                Some((self.held[from].iter().rposition(movable)?, to))
            });
            let Some((at, to)) = found else {
                givers.swap_remove(place);
                continue;
            };
            let partition = self.held[from].remove(at);
            self.sets[partition].retain(|&site| site != from);
            self.add(partition, to);
        }
    }

    /// Passes primaries along chains of shared partitions, which moves no rows.
    fn even_out_primaries(&mut self) {
        let mut counts = vec![0usize; self.held.len()];
        self.sets.iter().filter_map(|set| set.first()).for_each(|&site| counts[site] += 1);
        let mut givers: Vec<usize> = (0..counts.len()).collect();
        while let Some(place) = (0..givers.len()).max_by_key(|&place| counts[givers[place]]) {
            let from = givers[place];
            // The partition through which the search reached each site.
            let mut through = vec![None; counts.len()];
            let (mut queue, mut found) = (VecDeque::from([from]), None);
            while let Some(site) = queue.pop_front().filter(|_| found.is_none()) {
                for &partition in self.held[site].iter().filter(|&&partition| self.sets[partition][0] == site) {
                    let set = &self.sets[partition];
                    for &next in set.iter().filter(|&&next| next != from) {
                        if through[next].is_none() && self.fits(next, set.iter().filter(|&&other| other != next)) {
                            through[next] = Some(partition);
                            queue.push_back(next);
                            found = found.or((counts[next] + 1 < counts[from]).then_some(next));
                        }
                    }
                }
            }
            let Some(mut site) = found else {
                givers.swap_remove(place);
                continue;
            };
            counts[site] += 1;
            counts[from] -= 1;
            while let Some(partition) = through[site] {
                let set = &mut self.sets[partition];
                let at = set.iter().position(|&other| other == site).expect("the search came through this partition");
                site = set[0];
                set.swap(0, at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planner(
        servers: impl IntoIterator<Item = usize>,
        shards: usize,
        servers_per_host: usize,
        replicas: usize,
    ) -> Planner {
        let site = |server: usize, shard| Site {
            shard: ShardId((server * 100 + shard) as u64),
            server,
            host: server / servers_per_host,
        };
        let sites = servers.into_iter().flat_map(|server| (0..shards).map(move |shard| site(server, shard))).collect();
        Planner { sites, bans: BTreeSet::new(), replicas }
    }

    fn check_even(planner: &Planner, plan: &[Vec<ShardId>]) {
        for (what, taken) in [("primaries", 1), ("copies", planner.replicas)] {
            let share = (plan.len() * taken) as f64 / planner.sites.len() as f64;
            for site in &planner.sites {
                let count = plan.iter().filter(|set| set[..taken].contains(&site.shard)).count();
                assert!((count as f64 - share).abs() <= 1.0, "{site:?} has {count} {what}, and its share is {share}");
            }
        }
        assert!(
            plan.iter()
                .all(|set| set.iter().map(|shard| shard.0 / 100).collect::<BTreeSet<_>>().len() == planner.replicas)
        );
    }

    fn moved(before: &[Vec<ShardId>], after: &[Vec<ShardId>]) -> usize {
        before
            .iter()
            .zip(after)
            .map(|(before, after)| after.iter().filter(|shard| !before.contains(shard)).count())
            .sum()
    }

    #[test]
    fn one_more_server_takes_its_share_and_little_else_moves() {
        for (replicas, shards, servers_per_host) in
            [(1, 1, 1), (1, 3, 99), (2, 1, 1), (2, 2, 99), (3, 1, 99), (3, 4, 1)]
        {
            let mut plan = planner(0..replicas, shards, servers_per_host, replicas).plan(&vec![Vec::new(); 256]);
            for servers in replicas + 1..=12 {
                let planner = planner(0..servers, shards, servers_per_host, replicas);
                let next = planner.plan(&plan);
                check_even(&planner, &next);
                let most = 1.1 * (256 * replicas) as f64 / servers as f64;
                assert!(moved(&plan, &next) as f64 <= most, "{} moved to reach {servers} servers", moved(&plan, &next));
                assert_eq!(planner.plan(&next), next, "a plan that is reached stays");
                plan = next;
            }
        }
    }

    #[test]
    fn only_a_leaving_servers_copies_move() {
        let before = planner(0..6, 2, 1, 2).plan(&vec![Vec::new(); 256]);
        let planner = planner(1..6, 2, 1, 2);
        let after = planner.plan(&before);
        check_even(&planner, &after);
        assert_eq!(moved(&before, &after), before.iter().flatten().filter(|shard| shard.0 < 100).count());
    }

    #[test]
    fn copies_spread_to_a_second_host_when_one_comes() {
        let before = planner(0..3, 1, 3, 2).plan(&vec![Vec::new(); 64]);
        let after = planner(0..6, 1, 3, 2).plan(&before);
        assert!(after.iter().all(|set| set[0].0 / 300 != set[1].0 / 300));
    }

    #[test]
    fn shards_that_cannot_reach_each_other_get_nothing_new_to_share_and_keep_what_they_have() {
        let mut planner = planner(0..3, 1, 1, 2);
        planner.bans = [(ShardId(0), ShardId(100)), (ShardId(100), ShardId(0))].into();
        assert!(planner.plan(&vec![Vec::new(); 64]).iter().all(|set| set.len() == 2 && set.contains(&ShardId(200))));
        planner.sites.pop();
        let shared = [vec![ShardId(0), ShardId(100)]];
        assert_eq!(planner.plan(&shared), shared);
    }

    #[test]
    fn no_backup_is_made_the_primary_of_one_that_it_cannot_reach() {
        let mut planner = planner(0..3, 1, 1, 3);
        planner.bans = [(ShardId(100), ShardId(200)), (ShardId(200), ShardId(100))].into();
        let shared = vec![vec![ShardId(0), ShardId(100), ShardId(200)]; 6];
        assert_eq!(planner.plan(&shared), shared);
    }
}
