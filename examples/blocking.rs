//! An embedded cluster from plain threads: two workers fit a line in synchronous steps.
//!
//!     cargo run --release --example blocking

use paramesh::{Consistency, Job, LocalCluster, Reduce, Result, Sgd};

fn work(job: Job) -> Result<Vec<f32>> {
    let line = job
        .tensor("line")
        .shape([2])
        .optimizer(Sgd::new(0.5))
        .consistency(Consistency::Sync)
        .reduce(Reduce::Mean)
        .wait()?;
    while job.clock() < 500 {
        // Each worker sees other points of y = 3x - 1.
        let x = ((2 * job.clock() + u64::from(job.rank())) % 11) as f32 / 10.0;
        let weights = line.pull().wait()?;
        let error = weights[0] * x + weights[1] - (3.0 * x - 1.0);
        line.push(&[error * x, error]).wait()?;
        job.step().wait()?;
    }
    let weights = line.pull().wait()?;
    job.finish().wait()?;
    Ok(weights)
}

fn main() -> Result<()> {
    let cluster = LocalCluster::builder().servers(2).workers(2).start()?;
    let (first, second) = (cluster.connect(0).wait()?, cluster.connect(1).wait()?);
    let other = std::thread::spawn(|| work(second));
    let weights = work(first)?;
    assert_eq!(other.join().expect("the worker does not panic")?, weights);
    println!("y = {:.3}x {:+.3}", weights[0], weights[1]);
    Ok(())
}
