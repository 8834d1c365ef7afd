use futures_util::future::try_join;
use paramesh_sim::Moment;

use super::*;

/// Kills the scheduler at the next such moment, and starts it again two seconds later.
fn restart_at(sim: &Sim, moment: Moment) -> impl Future<Output = Result<()>> {
    let reached = sim.at(moment);
    async {
        reached.await;
        sim.crash("scheduler");
        sim.sleep(2 * SECOND).await;
        sim.start_scheduler();
        Ok(())
    }
}

#[test]
fn pushes_flow_and_a_move_ends_if_the_scheduler_dies_around_a_save_or_in_the_move() {
    for moment in
        [Moment::StateSave, Moment::StateSaved, Moment::Announcement, Moment::SnapshotStart, Moment::CopyFilled]
    {
        scenario(replicated, async |sim| {
            let (_job, table) = counting(&sim).await?;
            let (before, restart) = (sim.settled().await?, restart_at(&sim, moment));
            let added = sim.add_server();
            count_during(&table, restart).await?;
            assert!(table.pull(&[0]).await?[0] > 100.0, "pushes stood still at {moment:?}");
            let after = count_during(&table, sim.settled()).await?;
            assert_eq!(node(&after, &added).copies, 4);
            assert!(after.generation > before.generation && after.placement_epoch > before.placement_epoch);
            Ok(())
        });
    }
}

#[test]
fn a_barrier_outlives_the_scheduler() {
    for moment in [Moment::Barrier, Moment::StateSave, Moment::StateSaved] {
        scenario(
            |sim| sim.workers(2),
            async |sim| {
                let (first, second) = (sim.connect(0).await?, sim.connect(1).await?);
                sim.settled().await?;
                try_join(restart_at(&sim, moment), try_join(first.barrier(), second.barrier())).await?;
                let mut next = first.barrier();
                assert_waits(&mut next).await;
                try_join(next, second.barrier()).await.map(drop)
            },
        );
    }
}

#[test]
fn a_checkpoint_outlives_the_scheduler() {
    for moment in [Moment::StorageWrite, Moment::ManifestWrite] {
        scenario(replicated, async |sim| {
            let job = sim.connect(0).await?;
            let weights = train(&job, 3).await?;
            try_join(restart_at(&sim, moment), job.save("sim://c", "")).await?;
            train(&job, 5).await?;
            assert_eq!(job.restore("sim://c").force(true).await?.step, 3);
            assert_eq!(train(&job, 3).await?, weights);
            Ok(())
        });
    }
}

#[test]
fn a_panic_in_the_scheduler_is_survived_and_shown() {
    for actor in [0, 1] {
        scenario(replicated, async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.panic_actor("scheduler", actor);
            count_during(&table, sim.until(|status| status.scheduler_attempt == 2 && status.is_settled()))
                .await
                .map(drop)
        });
    }
}

#[test]
fn a_scheduler_with_no_saved_state_refuses_the_old_nodes() {
    scenario(
        |sim| sim,
        async |sim| {
            let (_job, table) = counting(&sim).await?;
            sim.crash("scheduler");
            sim.lose_state();
            sim.start_scheduler();
            assert_error(sim.exit_of("server-0").await, Error::Evicted, &["cluster", "--state"]);
            assert_error(count(&table).await, Error::Evicted, &["cluster"]);
            Ok(())
        },
    );
}

#[test]
fn of_two_schedulers_on_one_state_only_one_can_save() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, _) = counting(&sim).await?;
            sim.start_scheduler_as("usurper");
            sim.sleep(SECOND / 10).await;
            let mut declaration = job.table("new").dim(1).into_future();
            assert_waits(&mut declaration).await;
            assert_error(sim.exit_of("scheduler").await, Error::Evicted, &["another scheduler"]);
            Ok(())
        },
    );
}
