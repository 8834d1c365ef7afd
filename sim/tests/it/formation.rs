use futures_util::future::try_join;

use super::*;

#[test]
fn nodes_start_in_any_order() {
    for order in ["wsS", "wSs", "swS", "sSw", "Sws", "Ssw"] {
        scenario(
            |sim| sim.start_nodes(false),
            async |sim| {
                let mut worker = None;
                for node in order.chars() {
                    match node {
                        'S' => sim.start_scheduler(),
                        's' => sim.start_server("server-0"),
                        _ => worker = Some(sim.spawn_worker(0, async |job| train(&job, 2).await)),
                    }
                    sim.sleep(SECOND).await;
                }
                assert_ne!(worker.unwrap().await?, [0.0; 512]);
                sim.settled().await.map(drop)
            },
        );
    }
}

#[test]
fn a_node_that_never_comes_is_a_timeout_that_says_what_is_missing() {
    scenario(
        |sim| sim.servers(3).workers(2).start_nodes(false),
        async |sim| {
            sim.start_scheduler();
            sim.add_server();
            let missing = ["2 of 3 servers", "1 of 2 workers (rank 1)"];
            assert_error(sim.connect(0).await, Error::Timeout, &missing);
            assert_error(sim.exit_of("server-0").await, Error::Timeout, &missing);
            assert_error(sim.exit_of("scheduler").await, Error::Timeout, &missing);
            Ok(())
        },
    );
}

#[test]
fn a_double_or_a_stranger_is_refused_by_name_and_does_no_harm() {
    scenario(
        |sim| sim,
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            let refusals = async {
                assert_error(sim.connect_as("a", |job| job.rank(0)).await, Error::Refused, &["rank", "worker-0"]);
                assert_error(
                    sim.connect_as("b", |job| job.node_id("server-0")).await,
                    Error::Refused,
                    &["node id", "server-0"],
                );
                assert_error(
                    sim.connect_as("c", |job| job.job_name("other")).await,
                    Error::Refused,
                    &["\"other\"", "\"paramesh\""],
                );
                sim.settled().await
            };
            assert_eq!(count_during(&table, refusals).await?.nodes.len(), 2);
            Ok(())
        },
    );
}

#[test]
fn a_step_waits_for_a_worker_that_has_sent_nothing_yet() {
    scenario(
        |sim| sim.workers(2),
        async |sim| {
            let fast = sim.connect(0).await?;
            let table = counters(&fast, Consistency::Sync).await?;
            count(&table).await?;
            fast.step().await?;
            let mut pull = table.start_pull(&KEYS).await?;
            assert_waits(&mut pull).await;

            let slow = async {
                let slow = sim.connect(1).await?;
                count(&counters(&slow, Consistency::Sync).await?).await?;
                slow.step().await.map(|()| slow)
            };
            assert_eq!(try_join(pull, slow).await?.0, [2.0; 64]);
            Ok(())
        },
    );
}

#[test]
fn a_worker_with_a_mistyped_rank_is_not_waited_for_once_it_is_gone() {
    scenario(
        |sim| sim,
        async |sim| {
            sim.connect(5).await?.abandon().await?;
            sim.spawn_worker(0, async |job| train(&job, 1).await).await.map(drop)
        },
    );
}
