//! Seeded fuzzing of a running shard. The frames of a real run are damaged on their way, and whatever still decodes is
//! handed to the shard. `FUZZ=N` runs N times as many cases, starting with the same ones.

use fastrand::Rng;
use paramesh::Dtype;

use super::*;

const EDGES: [u64; 10] = [0, 1, 2, 3, 8, 255, 4097, (1 << 31) - 1, u32::MAX as u64, u64::MAX];

fn damage(bytes: &mut [u8], random: &mut Rng) {
    // A header ends in padding.
    let Some(last) = bytes.iter().rposition(|&byte| byte != 0) else { return };
    let (at, edge) = (random.usize(..bytes.len().min(last + 16)), EDGES[random.usize(..EDGES.len())].to_le_bytes());
    match random.u8(..4) {
        0 => bytes[at] = random.u8(..),
        1 => bytes[at] = random.u8(..8),
        kind => {
            bytes[at & !3..].iter_mut().zip(&edge[..if kind == 2 { 4 } else { 8 }]).for_each(|(byte, new)| *byte = *new)
        }
    }
}

/// Makes calls of every kind, and ignores what comes of them.
async fn work(sim: &Sim, rank: u32) -> Result<()> {
    let job = sim.connect(rank).await?.with_timeout(SECOND / 10);
    let (model, tensor) = (model(&job).await?, job.tensor("tensor").shape([5]).await?);
    let fleeting = job.table("fleeting").dim(3).ttl(2).min_count(2).dtype(Dtype::Bf16).await?;
    for step in 0..6 {
        let _ = model.push(&KEYS[step..12], &vec![1.0; 8 * (12 - step)]).await;
        let _ = (fleeting.push(&KEYS[..8], &[1.0; 24]).await, fleeting.remove(&[1]).await, tensor.fill(1.0).await);
        let _ = (model.axpy(0.5, &model).await, model.assign(&[3], &[1.0; 8]).await, job.step().await);
        let _ = (
            model.pull(&KEYS[..8]).await,
            fleeting.contains(&[2]).await,
            tensor.norm().await,
            fleeting.items().next().await,
        );
        match (rank, step) {
            (0, 1) => drop(sim.add_server()),
            (0, 3) => sim.crash("server-0"),
            (0, 4) => drop(sim.admin().save("sim://checkpoints").await),
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn no_frame_that_decodes_makes_a_shard_panic() {
    let factor = std::env::var("FUZZ").map_or(1, |factor| factor.parse().expect("FUZZ is a number"));
    let mut refused_writes = 0;
    for case in 0..1500 * factor {
        let builder =
            Sim::seed(case).servers(2).replicas(2).workers(2).partitions(2).step_timeout(SECOND).time_limit(5 * SECOND);
        let (_, report) = builder.run_and_report(async |sim| {
            let mut random = Rng::with_seed(paramesh_messages::mix(case));
            let one_in = 4 << random.u32(..5);
            sim.garble_frames(move |header, payload| match random.u32(..2 * one_in) {
                0 => damage(header, &mut random),
                1 => damage(payload, &mut random),
                _ => {}
            });
            futures_util::future::join(work(&sim, 0), work(&sim, 1)).await
        });
        assert_ne!(report.failure.as_deref(), Some("an actor panicked"), "case {case}");
        refused_writes += report.reached.get("WriteRefused").unwrap_or(&0);
    }
    assert!(refused_writes > 0, "no damage reached a partition");
}
