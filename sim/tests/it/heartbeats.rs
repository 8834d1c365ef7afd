use super::*;

#[test]
fn a_scheduler_that_was_paused_past_the_timeout_evicts_nobody() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        let before = sim.settled().await?;
        sim.pause("scheduler");
        count_during(&table, futures_util::FutureExt::map(sim.sleep(3 * SECOND), Ok)).await?;
        sim.heal();
        sim.sleep(3 * SECOND).await;
        assert_eq!(sim.settled().await?.placement_epoch, before.placement_epoch, "CALM");
        Ok(())
    });
}

#[test]
fn a_saturated_shard_is_not_failed_over() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            let before = sim.settled().await?;
            let busy = async {
                for _ in 0..20 {
                    sim.hang_shard("server-0", 0);
                    sim.sleep(SECOND / 4).await;
                    sim.heal();
                    sim.sleep(SECOND / 1000).await;
                }
                sim.settled().await
            };
            assert_eq!(count_during(&table, busy).await?.placement_epoch, before.placement_epoch, "CALM");
            Ok(())
        },
    );
}

#[test]
fn a_server_that_restarts_inside_the_timeout_holds_nothing() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.start_server("server-0");
            assert_error(table.pull(&KEYS).await, Error::DataLost, &["4 partitions", "server-0"]);
            Ok(())
        },
    );
}

#[test]
fn a_restarted_server_gets_its_rank_back_and_is_refilled() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        let rank = node(&sim.settled().await?, "server-1").rank;
        sim.start_server("server-1");
        let status = count_during(&table, sim.settled()).await?;
        assert_eq!((node(&status, "server-1").rank, node(&status, "server-1").copies >= 5), (rank, true));
        Ok(())
    });
}

#[test]
fn a_shard_that_panics_is_restarted_until_its_fourth_attempt_fails() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        for attempt in 2..=4 {
            sim.panic_actor("server-0", 0);
            count_during(
                &table,
                sim.until(|status| node(status, "server-0").attempt == attempt && status.is_settled()),
            )
            .await?;
        }
        sim.panic_actor("server-0", 0);
        assert_error(sim.exit_of("server-0").await, Error::Failed, &["shard", "4 attempts"]);
        count_during(&table, sim.settled()).await.map(drop)
    });
}

#[test]
fn a_shard_that_hangs_is_failed_over_while_its_heartbeats_go_on() {
    scenario(
        |sim| replicated(sim).threads(2),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.hang_shard("server-0", 1);
            count(&table).await?;
            assert!(node(&sim.settled().await?, "server-0").alive);
            sim.heal();
            count_during(&table, sim.until(|status| status.is_settled() && node(status, "server-0").copies >= 4))
                .await
                .map(drop)
        },
    );
}

#[test]
fn copies_that_cannot_reach_each_other_are_separated() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        sim.cut_one_way("server-0", "server-1");
        count(&table).await?;
        let status = count_during(&table, sim.settled()).await?;
        assert!(status.waiting.iter().any(|line| line.contains("cannot reach")), "{:?}", status.waiting);
        assert!(KEYS.iter().all(|&key| sim.copies_of("counters", key).contains(&"server-2".into())));
        Ok(())
    });
}

#[test]
fn a_dead_server_that_is_promoted_keeps_the_backup_that_it_once_complained_of() {
    scenario(
        |sim| sim.servers(4).replicas(3).partitions(64),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            let copies = |key| sim.copies_of("counters", key);
            let [heir, last, _] = <[String; 3]>::try_from(copies(0)).unwrap();
            sim.cut_one_way(&heir, &last);
            let _push = table.start_push(&[0], &[-1.0]).await?;
            while copies(0).contains(&last) {
                sim.sleep(SECOND / 1000).await;
            }
            sim.heal();
            let key = KEYS.into_iter().find(|&key| copies(key)[1..] == [&*heir, &last]).unwrap();
            sim.isolate(&heir);
            sim.crash(&heir);
            sim.crash(&copies(key)[0]);
            assert_eq!(table.pull(&[key]).await?, [1.0], "KEPT");
            Ok(())
        },
    );
}

#[test]
fn a_worker_that_cannot_reach_a_primary_gets_an_error_that_names_the_link() {
    scenario(replicated, async |sim| {
        let (_job, table) = counting(&sim).await?;
        sim.cut_one_way("server-2", "worker-0");
        assert_error(table.pull(&KEYS).await, Error::Timeout, &["server-2:0", "this worker"]);
        assert_error(count(&table).await, Error::OutcomeUnknown, &["server-2:0"]);
        sim.heal();
        count(&table).await?;
        assert!(table.pull(&KEYS).await?.iter().all(|count| [2.0, 3.0].contains(count)), "at most once");
        Ok(())
    });
}
