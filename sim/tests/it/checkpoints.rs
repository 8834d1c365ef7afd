use futures_util::future::{join, try_join};
use paramesh_sim::{Moment, StorageFault};

use super::*;

const URL: &str = "sim://checkpoints";

/// Goes back to the newest checkpoint, trains on to step 12, and checks the bits. Returns the checkpoint's step.
async fn check_restore(job: &Job) -> Result<u64> {
    let step = job.restore(URL).force(true).await?.step;
    assert_eq!(train(job, 12).await?, UNDISTURBED.clone());
    Ok(step)
}

static UNDISTURBED: std::sync::LazyLock<Vec<f32>> =
    std::sync::LazyLock::new(|| std::thread::spawn(|| undisturbed(12)).join().unwrap());

#[test]
fn storage_that_fails_or_fills_at_any_write_leaves_the_last_checkpoint_and_training_alone() {
    for (fault, writes) in [StorageFault::Full, StorageFault::Stuck]
        .into_iter()
        .flat_map(|fault| (0..40).step_by(3).map(move |writes| (fault, writes)))
    {
        Sim::seed(writes)
            .servers(2)
            .step_timeout(5 * SECOND)
            .run(async |sim| {
                let job = sim.connect(0).await?;
                train(&job, 3).await?;
                job.save(URL, "").await?;
                train(&job, 5).await?;
                let table = model(&job).await?;
                let fail = async {
                    for _ in 0..writes {
                        let (block, manifest) =
                            (Box::pin(sim.at(Moment::StorageWrite)), Box::pin(sim.at(Moment::ManifestWrite)));
                        if let futures_util::future::Either::Right(_) =
                            futures_util::future::select(block, manifest).await
                        {
                            break;
                        }
                    }
                    sim.break_storage(fault);
                    table.pull(&KEYS).await?;
                    sim.sleep(6 * SECOND).await;
                    sim.heal();
                    train(&job, 8).await?;
                    Ok::<_, Error>(())
                };
                let (saved, trained) = join(sim.admin().save(URL), fail).await;
                trained?;
                // A save that began late enough may have outlasted the fault.
                if let Err(error) = &saved {
                    assert_eq!(sim.admin().status().await?.checkpoint_error, Some(error.to_string()));
                }
                assert_eq!(check_restore(&job).await?, saved.map_or(3, |saved| saved.step));
                Ok::<_, Error>(())
            })
            .unwrap();
    }
}

#[test]
fn a_refused_restore_is_no_failed_checkpoint() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, table) = counting(&sim).await?;
            job.save(URL, "").await?;
            assert_error(job.restore(URL).await, Error::Refused, &["holds rows"]);
            let status = sim.admin().status().await?;
            assert_eq!((status.checkpoints_failed, status.checkpoint_error), (0, None));
            count(&table).await
        },
    );
}

#[test]
fn a_full_disk_is_reported_with_the_file() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, table) = counting(&sim).await?;
            let (reached, save) = (sim.at(Moment::StorageWrite), job.save(URL, ""));
            let fill = async {
                reached.await;
                sim.break_storage(StorageFault::Full);
                sim.sleep(SECOND).await;
                sim.heal();
            };
            assert_error(join(save, fill).await.0, Error::Failed, &[URL, ".blocks", "no space"]);
            count(&table).await
        },
    );
}

#[test]
fn a_checkpoint_taken_during_a_failover_or_a_move_has_the_same_bits() {
    for event in ["crash", "scale out", "scale in"] {
        scenario(replicated, async |sim| {
            let job = sim.connect(0).await?;
            train(&job, 2).await?;
            let disturb = async {
                let writer = sim.at(Moment::StorageWrite).await.from;
                match event {
                    "crash" => sim.crash(&writer),
                    "scale out" => drop(sim.add_server()),
                    _ => sim.terminate(&writer),
                }
                Ok(())
            };
            try_join(try_join(sim.admin().save(URL), disturb), train(&job, 11)).await?;
            assert!(check_restore(&job).await? >= 2);
            Ok(())
        });
    }
}

#[test]
fn a_file_that_is_cut_short_altered_or_gone_is_refused_by_name_and_nothing_is_half_loaded() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 5] = [
        |_| None,
        |bytes| Some(bytes[..bytes.len() - 1].into()),
        |bytes| Some(flip(bytes, |_| 3)),
        |bytes| Some(flip(bytes, |len| len / 3)),
        |bytes| Some(flip(bytes, |len| len - 9)),
    ];
    fn flip(mut bytes: Vec<u8>, place: fn(usize) -> usize) -> Vec<u8> {
        let at = place(bytes.len());
        bytes[at] ^= 1;
        bytes
    }
    // Two servers' files and a manifest, for the base and for its delta.
    for (file, damage) in (0..6).flat_map(|file| damages.map(|damage| (file, damage))) {
        let result = Sim::seed(1).servers(2).run(async |sim| {
            let job = sim.connect(0).await?;
            train(&job, 2).await?;
            job.save(URL, "").await?;
            train(&job, 3).await?;
            let delta = job.save(URL, "").await?.url;
            let mut files = sim.files().into_iter().filter(|path| !path.ends_with("owner.json"));
            let (weights, path) = (train(&job, 4).await?, files.nth(file).unwrap());
            sim.alter_file(&path, damage);
            assert_error(job.restore(&delta).force(true).await, Error::Refused, &[&path]);
            assert_error(job.restore(&delta).force(true).weights_only(true).await, Error::Refused, &[&path]);
            assert_eq!(train(&job, 4).await?, weights);
            Ok::<_, Error>(())
        });
        result.unwrap();
    }
}

#[test]
fn rows_removed_between_deltas_stay_removed_on_another_number_of_servers() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let (job, table) = counting(&sim).await?;
            table.assign(&Vec::from_iter(100..3000), &[1.0; 2900]).await?;
            let full = job.save(URL, "").await?;
            table.remove(&[1, 2]).await?;
            job.save(URL, "").await?;
            table.remove(&[3]).await?;
            table.push(&[2], &[-5.0]).await?;
            assert!(job.save(URL, "mine").await?.bytes < full.bytes / 10);

            sim.running("server-").iter().for_each(|server| sim.crash(server));
            assert_error(table.pull(&KEYS).await, Error::DataLost, &["checkpoint-00000003", "--force"]);
            (0..3).for_each(|_| drop(sim.add_server()));
            assert_error(job.restore(URL).await, Error::Refused, &["force"]);
            assert_eq!(job.restore(URL).force(true).await?.state.as_deref(), Some("mine"));
            assert_eq!(table.contains(&[0, 1, 2, 3]).await?, [true, false, true, false]);
            assert_eq!((table.pull(&[2]).await?, table.len().await?), (vec![5.0], 2962));
            Ok(())
        },
    );
}

#[test]
fn pruning_keeps_what_the_kept_checkpoints_need_and_chains_stay_short() {
    scenario(
        |sim| sim,
        async |sim| {
            let job = sim.connect(0).await?;
            job.checkpoint_every(URL, 1000 * SECOND, 2).await?;
            // Beside these rows, which do not change, the deltas are small.
            fill(&job.table("large").dim(1).await?).await?;
            fill(&job.table("larger").dim(1).optimizer(Adam::new(0.1)).await?).await?;
            let (mut urls, mut most) = (Vec::new(), 0);
            for _ in 0..20 {
                train(&job, job.clock() + u64::from(job.clock() < 11)).await?;
                urls.push(job.save(URL, "").await?.url);
                most = most.max(sim.files().iter().filter(|path| path.ends_with("manifest.json")).count());
            }
            assert_eq!((most, sim.files().len()), (9, 3 * 4));
            job.restore(&urls[18]).force(true).await?;
            check_restore(&job).await.map(drop)
        },
    );
}

#[test]
fn a_directory_that_the_servers_do_not_share_is_an_error_at_save_time() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, _) = counting(&sim).await?;
            sim.break_storage(StorageFault::Unshared);
            assert_error(job.save(URL, "").await, Error::Failed, &["must share the checkpoint directory"]);
            Ok(())
        },
    );
}

#[test]
fn a_worker_that_joins_during_a_save_does_not_take_it_for_its_resume() {
    scenario(
        |sim| sim,
        async |sim| {
            let job = sim.connect(0).await?;
            train(&job, 2).await?;
            let joiner = async {
                sim.at(Moment::StorageWrite).await;
                sim.break_storage(StorageFault::Slow);
                let joiner = sim.connect(1).await?;
                assert_eq!(joiner.resume(URL).await?, None);
                Ok(joiner)
            };
            let (_, joiner) = try_join(job.save(URL, ""), joiner).await?;
            assert_waits(&mut joiner.barrier()).await;
            Ok(())
        },
    );
}

#[test]
fn a_save_that_was_given_up_on_is_not_taken_for_the_next() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, _) = counting(&sim).await?;
            drop(futures_util::future::select(job.save(URL, ""), Box::pin(sim.at(Moment::StorageWrite))).await);
            assert!(job.save("sim://other", "").await?.url.starts_with("sim://other/"));
            Ok(())
        },
    );
}

#[test]
fn a_timed_save_that_waits_for_a_silent_server_does_not_hold_up_a_restore() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let job = sim.connect(0).await?;
            train(&job, 3).await?;
            job.save(URL, "").await?;
            sim.isolate("server-0");
            job.checkpoint_every(URL, SECOND / 10, 2).await?;
            sim.sleep(SECOND).await;
            assert_eq!((check_restore(&job).await?, sim.now() < 10 * SECOND), (3, true));
            Ok(())
        },
    );
}

fn bases(sim: &Sim, url: &str) -> usize {
    let mut count = 0;
    sim.alter_file(&format!("{url}/manifest.json"), |bytes| {
        count = serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["checkpoint"]["bases"]
            .as_array()
            .unwrap()
            .len();
        Some(bytes)
    });
    count
}

#[test]
fn a_new_base_is_begun_once_the_deltas_have_half_the_bytes_of_the_last() {
    scenario(
        |sim| sim,
        async |sim| {
            let (job, table) = counting(&sim).await?;
            let mut chain = Vec::new();
            for changed in [4000, 4000, 4000, 800, 800, 800, 800] {
                table.assign(&Vec::from_iter(0..changed), &vec![1.0; changed as usize]).await?;
                chain.push(bases(&sim, &job.save(URL, "").await?.url));
            }
            assert_eq!(chain, [0, 1, 0, 1, 2, 3, 0]);
            Ok(())
        },
    );
}

#[test]
fn a_save_on_a_base_whose_bits_have_rotted_is_a_full_one() {
    scenario(
        |sim| sim,
        async |sim| {
            let job = sim.connect(0).await?;
            train(&job, 2).await?;
            job.save(URL, "").await?;
            sim.alter_file(sim.files().last().unwrap(), |mut bytes| {
                bytes[1000] ^= 1;
                Some(bytes)
            });
            train(&job, 3).await?;
            job.save(URL, "").await?;
            check_restore(&job).await.map(|step| assert_eq!(step, 3))
        },
    );
}

/// On NFS, a scheduler that had looked for the directory in vain would not see what the servers made there.
#[test]
fn the_scheduler_makes_a_checkpoints_directory_before_any_server_writes_there() {
    scenario(
        |sim| sim.servers(2),
        async |sim| {
            let (job, _) = counting(&sim).await?;
            let first_file = async {
                while sim.at(Moment::StorageWrite).await.from == "scheduler" {}
                sim.files()
            };
            let (files, saved) = join(first_file, job.save(URL, "")).await;
            assert_eq!(files, [format!("{}/owner.json", saved?.url)]);
            Ok(())
        },
    );
}
