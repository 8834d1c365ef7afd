use paramesh::ClusterState;
use paramesh_sim::Moment;

use super::*;

const STAGES: [Moment; 4] = [Moment::SnapshotStart, Moment::SnapshotRows, Moment::SnapshotEnd, Moment::CopyFilled];

#[test]
fn the_source_or_the_target_dies_at_each_stage_of_a_move() {
    for (moment, kill_target) in STAGES.into_iter().flat_map(|moment| [(moment, false), (moment, true)]) {
        scenario(
            |sim| sim.servers(2).replicas(2),
            async |sim| {
                let (_job, table) = counting(&sim).await?;
                fill(&table).await?;
                let (reached, target) = (sim.at(moment), sim.add_server());
                let fault = async {
                    let source = reached.await.from;
                    sim.crash(if kill_target { &target } else { &source });
                    sim.settled().await
                };
                count_during(&table, fault).await?;
                assert_filled(&table).await
            },
        );
    }
}

#[test]
fn with_one_copy_a_move_whose_target_dies_is_dropped() {
    for moment in &STAGES[..3] {
        scenario(
            |sim| sim.partitions(2),
            async |sim| {
                let (_job, table) = counting(&sim).await?;
                fill(&table).await?;
                let (reached, target) = (sim.at(*moment), sim.add_server());
                let fault = async {
                    reached.await;
                    sim.crash(&target);
                    sim.settled().await
                };
                count_during(&table, fault).await?;
                assert_filled(&table).await
            },
        );
    }
}

#[test]
fn the_bytes_moved_are_those_of_the_latest_step_whoever_sent_them() {
    scenario(
        |sim| sim,
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            fill(&table).await?;
            sim.add_server();
            sim.until(|status| status.staying_servers() == 2).await?;
            let out = sim.settled().await?.moved_bytes;
            sim.admin().scale_in(["server-1"]).await?;
            let back = sim.settled().await?.moved_bytes;
            // Half of 4,000 rows, each of a key, a weight and a stamp.
            assert!([out, back].iter().all(|bytes| (28_000..48_000).contains(bytes)), "{out} and {back}");
            sim.add_server();
            sim.until(|status| status.staying_servers() == 2).await?;
            sim.settled().await?;
            sim.admin().scale_in(["server-0"]).await?;
            let last = sim.settled().await?.moved_bytes;
            assert!((28_000..48_000).contains(&last), "{last}");
            Ok(())
        },
    );
}

#[test]
fn a_scale_out_whose_servers_do_not_all_come_is_rolled_back() {
    scenario(
        |sim| sim.formation_timeout(3 * SECOND),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.admin().scale_out(3).await?;
            let came = sim.add_server();
            let status = sim.until(|status| status.staying_servers() == 2).await?;
            assert_eq!(
                (status.state, &status.waiting[..]),
                (ClusterState::ScaleOut, &["the scale-out has 2 of 3 servers".into()][..])
            );
            count_during(&table, sim.exit_of(&came)).await?;
            assert_eq!(node(&sim.settled().await?, "server-0").partitions, 8);
            Ok(())
        },
    );
}

#[test]
fn requests_that_overlap_or_would_leave_too_little_are_refused_with_the_reason() {
    scenario(
        |sim| replicated(sim).memory_limit(150_000),
        async |sim| {
            let ((_job, table), admin) = (counting(&sim).await?, sim.admin());
            fill(&table).await?;
            sim.until(|status| status.tables.iter().any(|table| table.rows == 4064)).await?;
            sim.sleep(SECOND).await;
            assert_error(admin.scale_in(["server-0", "server-1"]).await, Error::Refused, &["2 must stay, and 1 would"]);
            assert_error(admin.scale_in(["server-0"]).await, Error::Refused, &["memory limit is 150000"]);
            assert_error(admin.scale_in(["worker-0"]).await, Error::Refused, &["not a server"]);
            assert_error(admin.scale_in(["nobody"]).await, Error::Refused, &["\"nobody\"", "server-0"]);
            assert_error(admin.scale_out(2).await, Error::Refused, &["3 servers already"]);
            admin.scale_out(4).await?;
            assert_error(admin.scale_out(5).await, Error::Refused, &["4 servers is still waiting"]);
            assert_error(admin.scale_in(["server-0"]).await, Error::Refused, &["4 servers is still waiting"]);
            Ok(())
        },
    );
}

#[test]
fn a_scale_in_keeps_its_copies_while_the_others_cannot_reach_each_other() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        sim.cut("server-0", "server-2");
        count(&table).await?;
        sim.until(|status| status.under_replicated == 0 && status.moving == 0).await?;
        sim.admin().scale_in(["server-1"]).await?;
        // Long enough for the link to be tried again, twice.
        for _ in 0..30 {
            sim.sleep(SECOND).await;
            let status = sim.admin().status().await?;
            assert_eq!((status.state, status.under_replicated), (ClusterState::ScaleIn, 0), "{status:?}");
        }

        sim.heal();
        sim.exit_of("server-1").await?;
        sim.crash("server-0");
        assert_counts(&table, 2).await
    });
}

#[test]
fn a_hot_partition_moves_over_a_slow_link() {
    scenario(
        |sim| sim.partitions(1),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            fill(&table).await?;
            let target = sim.add_server();
            sim.throttle(&target, 20_000);
            sim.settled().await?;
            sim.admin().scale_in(["server-0"]).await?;
            let start = sim.now();
            count_during(&table, sim.exit_of("server-0")).await?;
            // The rows alone take 3.2 seconds, and the pushes share the link with them.
            assert!((3 * SECOND..8 * SECOND).contains(&(sim.now() - start)), "it took {:?}", sim.now() - start);
            sim.heal();
            assert_filled(&table).await
        },
    );
}

#[test]
fn a_terminated_server_hands_over_or_says_what_is_left() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.terminate("server-0");
            count_during(&table, sim.exit_of("server-0")).await?;
            sim.terminate("server-1");
            sim.until(|status| status.waiting.iter().any(|line| line.contains("waits for another server"))).await?;
            assert_error(
                sim.exit_of("server-1").await,
                Error::Timeout,
                &["8 partitions", "8 of them as the only copy"],
            );
            Ok(())
        },
    );
}

#[test]
fn a_terminated_server_leaves_though_its_agent_panics_before_the_scheduler_hears() {
    scenario(
        |sim| sim.servers(2).threads(1),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.crash("scheduler");
            sim.terminate("server-0");
            sim.panic_actor("server-0", 1);
            sim.start_scheduler();
            count_during(&table, sim.exit_of("server-0")).await.map(drop)
        },
    );
}
