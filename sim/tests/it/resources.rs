//! Running out of memory (ROOM), and calls that are retried for ever (BOUND).

use paramesh_sim::StorageFault;

use super::*;

#[test]
fn a_full_server_refuses_only_new_rows_until_a_scale_out() {
    scenario(
        |sim| sim.memory_limit(100_000),
        async |sim| {
            let (job, table) = counting(&sim).await?;
            assert_error(fill(&table).await, Error::PartialPush, &["memory limit"]);
            assert_error(table.push(&[9999], &[1.0]).await, Error::Refused, &["server-0", "memory limit"]);
            let beside = KEYS
                .into_iter()
                .find(|&key| paramesh_messages::mix(key) >> 61 != paramesh_messages::mix(9999) >> 61)
                .unwrap();
            assert_error(table.push(&[beside, 9999], &[0.0; 2]).await, Error::PartialPush, &["server-0"]);
            count(&table).await?;
            job.save("sim://c", "").await?;

            (0..3).for_each(|_| drop(sim.add_server()));
            sim.settled().await?;
            table.push(&[9999], &[1.0]).await?;
            assert_counts(&table, 2).await
        },
    );
}

#[test]
fn a_full_server_takes_new_rows_where_others_have_expired() {
    scenario(
        |sim| sim.memory_limit(100_000),
        async |sim| {
            let job = sim.connect(0).await?;
            let table = job.table("counters").dim(1).ttl(1).await?;
            assert_error(fill(&table).await, Error::PartialPush, &["memory limit"]);
            job.step().await?;
            job.step().await?;
            sim.sleep(SECOND).await;
            table.push(&[9999], &[1.0]).await?;
            assert_eq!(table.len().await?, 1);
            Ok(())
        },
    );
}

#[test]
fn a_full_server_is_given_no_copies_to_repair() {
    scenario(
        |sim| replicated(sim).memory_limit(40_000),
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.until(|status| status.waiting.len() == 3).await?;
            sim.crash("server-0");
            sim.sleep(3 * SECOND).await;
            let status = sim.admin().status().await?;
            assert!(status.under_replicated >= 5 && status.waiting[0].contains("wait for memory"), "{status:?}");
            assert_counts(&table, 1).await
        },
    );
}

/// Rows of a page each.
async fn pages(job: &Job, name: &str) -> Result<Table> {
    job.table(name).dim(1024).await
}

/// Adds one row at a time until there are `rows`, or one is refused. Returns the keys.
async fn fill_to(table: &Table, rows: u64) -> Vec<u64> {
    let mut keys = Vec::new();
    while (keys.len() as u64) < rows && table.assign(&[keys.len() as u64], &[7.0; 1024]).await.is_ok() {
        keys.push(keys.len() as u64);
    }
    keys
}

async fn assert_kept(table: &Table, keys: &[u64]) -> Result<()> {
    assert!(table.pull(keys).await?.iter().all(|&value| value == 7.0), "KEPT");
    Ok(())
}

fn says(status: &Status, words: &str) -> bool {
    status.waiting.iter().any(|line| line.contains(words))
}

const LIMIT: u64 = 1_000_000;

#[test]
fn neither_a_repair_nor_a_handover_takes_a_server_past_its_limit_while_another_copy_is_left() {
    for crashes in [true, false] {
        scenario(
            |sim| replicated(sim).partitions(24).memory_limit(LIMIT),
            async |sim| {
                let table = pages(&sim.connect(0).await?, "t").await?;
                let keys = fill_to(&table, 290).await;
                if crashes {
                    sim.crash("server-0")
                } else {
                    sim.terminate("server-0")
                }
                sim.sleep(5 * SECOND).await;
                let status = sim.admin().status().await?;
                assert!(status.nodes.iter().all(|node| node.bytes <= LIMIT), "{status:?}");
                assert!(
                    status.under_replicated > 0 && status.lost == 0 && says(&status, "wait for memory"),
                    "{status:?}"
                );
                sim.add_server();
                sim.settled().await?;
                assert_kept(&table, &keys).await
            },
        );
    }
}

#[test]
fn a_last_copy_passes_the_limit_aloud_but_never_what_the_machine_has() {
    scenario(
        |sim| sim.servers(2).memory_limit(LIMIT),
        async |sim| {
            let table = pages(&sim.connect(0).await?, "t").await?;
            let keys = fill_to(&table, 380).await;
            sim.squeeze_memory("server-1", 400_000);
            sim.terminate("server-0");
            let status = sim.until(|status| says(status, "its machine's memory")).await?;
            assert_eq!(node(&status, "server-0").standing, "draining");
            sim.heal();
            sim.exit_of("server-0").await?;
            sim.until(|status| says(status, "past its memory limit of 1000000 bytes")).await?;
            assert_kept(&table, &keys).await
        },
    );
}

#[test]
fn a_server_on_a_full_machine_refuses_by_name_though_it_has_no_limit_of_its_own() {
    scenario(
        |sim| sim.servers(2).replicas(2),
        async |sim| {
            let table = pages(&sim.connect(0).await?, "t").await?;
            sim.squeeze_memory("server-1", 300_000);
            let keys = fill_to(&table, 1000).await;
            assert_error(
                table.assign(&[keys.len() as u64], &[1.0; 1024]).await,
                Error::Refused,
                &["server-1", "its machine's memory"],
            );
            assert_eq!(sim.until(|status| says(status, "its machine's memory")).await?.under_replicated, 0);
            assert_kept(&table, &keys).await
        },
    );
}

#[test]
fn the_memory_of_removed_or_expired_rows_serves_another_table() {
    for expires in [false, true] {
        scenario(
            |sim| sim.servers(2).replicas(2).memory_limit(LIMIT),
            async |sim| {
                let job = sim.connect(0).await?;
                let (old, new) = (job.table("old").dim(1024).ttl(1).await?, pages(&job, "new").await?);
                let keys = fill_to(&old, 1000).await;
                if expires {
                    job.step().await.and(job.step().await)?
                } else {
                    old.remove(&keys).await?
                }
                sim.sleep(SECOND).await;
                assert!(fill_to(&new, 1000).await.len() > keys.len() * 9 / 10);
                Ok(())
            },
        );
    }
}

/// The simulator checks the queues meanwhile.
#[test]
fn a_pull_that_is_retried_while_a_peer_is_late_does_not_pile_up() {
    scenario(
        |sim| sim.workers(2),
        async |sim| {
            let (early, late) = (sim.connect(0).await?, sim.connect(1).await?);
            let (table, keys) = (counters(&early, Consistency::Sync).await?, Vec::from_iter(0..500));
            early.step().await?;
            for _ in 0..50 {
                assert_error(table.with_timeout(SECOND / 50).pull(&keys).await, Error::Timeout, &[]);
            }
            late.step().await?;
            assert_counts(&table, 0).await
        },
    );
}

#[test]
fn pushes_that_are_retried_while_a_backup_is_stopped_and_the_scheduler_is_down_time_out_and_do_not_pile_up() {
    scenario(
        |sim| sim.servers(2).replicas(2),
        async |sim| {
            let ((job, table), keys) = (counting(&sim).await?, Vec::from_iter(100..600));
            sim.crash("scheduler");
            sim.pause("server-1");
            for _ in 0..50 {
                let start = sim.now();
                assert_error(
                    table.with_timeout(SECOND / 50).push(&keys, &[1.0; 500]).await,
                    Error::OutcomeUnknown,
                    &[],
                );
                assert!(sim.now() - start < SECOND / 2, "the timeout did not cover the wait for budget");
                sim.reset("worker-0", "server-0");
            }
            sim.heal();
            sim.start_scheduler();
            count(&table).await?;
            assert_counts(&table, 2).await.and(job.finish().await)
        },
    );
}

#[test]
fn a_barriers_timeout_holds_while_the_scheduler_is_down_paused_or_cannot_save() {
    for fault in ["down", "paused", "full"] {
        scenario(
            |sim| sim.workers(2),
            async |sim| {
                let (job, other) = (sim.connect(0).await?, sim.connect(1).await?);
                match fault {
                    "down" => sim.crash("scheduler"),
                    "paused" => sim.pause("scheduler"),
                    _ => {
                        sim.break_storage(StorageFault::Full);
                        assert_waits(&mut other.table("unsaved").dim(1).into_future()).await;
                        sim.until(|status| says(status, "no space left")).await?;
                    }
                }
                let start = sim.now();
                let [job, other] = [job, other].map(|job| job.with_timeout(SECOND));
                let (first, second) = futures_util::future::join(job.barrier(), other.barrier()).await;
                [first, second].into_iter().for_each(|result| {
                    assert_error(result, Error::Timeout, &[if fault == "full" { "no space" } else { "scheduler" }])
                });
                assert!(sim.now() - start < 2 * SECOND);
                Ok(())
            },
        );
    }
}

#[test]
fn a_worker_whose_connect_timed_out_is_no_loss_to_the_job() {
    for policy in [paramesh::OnWorkerLoss::Wait, paramesh::OnWorkerLoss::Fail] {
        scenario(
            |sim| sim.on_worker_loss(policy),
            async |sim| {
                let job = sim.connect(0).await?;
                train(&job, 2).await?;
                sim.cut("late", "server-0");
                assert_error(
                    sim.connect_as("late", |builder| builder.timeout(SECOND)).await,
                    Error::Timeout,
                    &["to join"],
                );
                sim.sleep(40 * SECOND).await;
                train(&job, 4).await.map(drop)
            },
        );
    }
}

#[test]
fn an_observer_may_declare_a_table_but_neither_drop_one_nor_schedule_checkpoints() {
    scenario(
        |sim| sim,
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            let observer = sim.connect_as("observer", |builder| builder.observer(true)).await?;
            observer.table("new").dim(1).await?;
            assert_error(observer.drop_table("counters").await, Error::Refused, &["observer"]);
            assert_error(observer.checkpoint_every("sim://c", SECOND, 1).await, Error::Refused, &["observer"]);
            assert_counts(&table, 1).await
        },
    );
}
