//! Tests a training loop of your own: it must give the same bits whatever befalls the cluster.
//!
//!     cargo run --release -p paramesh-sim --example training_under_faults

use futures_util::future::try_join;
use paramesh::{Adagrad, Consistency, Job, Result};
use paramesh_sim::Sim;

/// The code under test, exactly as it would run on a real cluster. It pulls each row towards its key.
async fn train(job: Job) -> Result<Vec<f32>> {
    let table = job.table("rows").dim(1).optimizer(Adagrad::new(1.0)).consistency(Consistency::Sync).await?;
    while job.clock() < 100 {
        let keys: Vec<u64> = (0..8).map(|at| (job.clock() + 3 * at + u64::from(job.rank())) % 10).collect();
        let gradients: Vec<f32> =
            table.pull(&keys).await?.iter().zip(&keys).map(|(row, &key)| row - key as f32).collect();
        table.push(&keys, &gradients).await?;
        job.step().await?;
    }
    table.pull(&Vec::from_iter(0..10)).await
}

async fn two_workers(sim: &Sim) -> Result<Vec<f32>> {
    Ok(try_join(sim.spawn_worker(0, train), sim.spawn_worker(1, train)).await?.0)
}

fn main() -> Result<()> {
    let expected = Sim::seed(0).workers(2).run(async |sim| two_workers(&sim).await)?;
    println!("undisturbed: {expected:.2?}");
    for seed in 0..20 {
        let cluster = Sim::seed(seed).servers(3).replicas(2).workers(2);
        let (weights, report) = cluster.run_and_report(async |sim| sim.with_faults(two_workers(&sim)).await);
        assert_eq!((weights, report.failure), (Some(Ok(expected.clone())), None), "seed {seed}");
        println!("seed {seed}: the same bits after {:?}", report.faults);
    }
    Ok(())
}
