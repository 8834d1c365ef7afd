//! The workloads with few keys and many workers, partitions or tables. They measure what a server spends on anything but keys.

use std::time::Instant;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use paramesh::{Consistency, Job, Pull, Push, Sgd, Tensor};
use serde_json::json;

use super::sparse::scatter;
use super::testbed::{Testbed, on_threads};
use super::{Bench, Outcome, Timing};

const WORKERS: u32 = 32;
const KEYS: u64 = 4;
const DIM: usize = 16;
/// The workers take this many steps between two looks at the time.
const ROUND_STEPS: usize = 20;
const TENSOR_LEN: usize = 256;

/// Declares synchronous tensors with first values, as a PyTorch model does for its dense parameters. Each starts as its number.
fn declare_tensors(job: &Job, count: usize) -> Result<Vec<Tensor>> {
    let declare = |number| {
        let (tensor, values) = (job.tensor(&format!("tensor{number}")), [number as f32; TENSOR_LEN]);
        Ok(tensor
            .shape([TENSOR_LEN])
            .optimizer(Sgd::new(1.0))
            .consistency(Consistency::Sync)
            .first_values(&values)
            .wait()?)
    };
    (0..count).progress().map(declare).collect()
}

/// Checks the tensors after `steps` pushes of -1.
fn check_tensors(job: &Job, tensors: &[Tensor], steps: usize) -> Result<()> {
    for (number, values) in job.pull(&Vec::from_iter(tensors.iter().map(Pull::tensor))).wait()?.iter().enumerate() {
        ensure!(*values == [(number + steps) as f32; TENSOR_LEN], "tensor {number} is wrong");
    }
    Ok(())
}

impl Bench {
    /// Takes `round`s of steps, and returns the servers' CPU milliseconds for each, and how many it took in all.
    fn cpu_ms_per_round(&self, testbed: &Testbed<'_>, mut round: impl FnMut() -> Result<()>) -> Result<(f64, usize)> {
        round()?;
        let before = testbed.cpu_seconds()?;
        let rounds = Timing::until(|elapsed| elapsed.as_secs_f64() >= self.args.seconds, round)?.0.len();
        Ok((1e3 * (testbed.cpu_seconds()? - before) / rounds as f64, rounds + 1))
    }

    fn small_step_ms(&self, partitions: u32) -> Result<f64> {
        let testbed = Testbed::start_with(&self.launcher, 1, self.args.replicas.unwrap_or(1), WORKERS, |scheduler| {
            scheduler.partitions(partitions)
        })?;
        let jobs = Vec::from_iter([&testbed.job].into_iter().chain(&testbed.other_workers));
        let tables = on_threads(&jobs, |job| {
            Ok(job.table("table").dim(DIM).optimizer(Sgd::new(1.0)).consistency(Consistency::Sync).wait()?)
        })?;
        let keys = |job: &Job| Vec::from_iter((0..KEYS).map(|key| scatter(KEYS * u64::from(job.rank()) + key)));
        let take_steps = |(job, table): (&&Job, &paramesh::Table)| {
            for _ in 0..ROUND_STEPS {
                let expected = [job.clock() as f32; KEYS as usize * DIM];
                ensure!(table.pull(&keys(job)).wait()? == expected, "the rows of worker {} are wrong", job.rank());
                table.push(&keys(job), &[-1.0; KEYS as usize * DIM]).wait()?;
                job.step().wait()?;
            }
            Ok(())
        };
        let (round_ms, _) =
            self.cpu_ms_per_round(&testbed, || on_threads(jobs.iter().zip(&tables), take_steps).map(drop))?;
        Ok(round_ms / ROUND_STEPS as f64)
    }

    pub(super) fn small_steps(&self) -> Result<Outcome> {
        let (few, many) = (self.small_step_ms(16)?, self.small_step_ms(4096)?);
        Ok(Outcome { value: many, unit: "ms", more: json!({ "at_16_partitions_ms": few, "ratio": many / few }) })
    }

    pub(super) fn declare(&self) -> Result<Outcome> {
        let testbed = Testbed::start(&self.launcher, 3, self.args.replicas.unwrap_or(2))?;
        let (before, start) = (testbed.cpu_seconds()?, Instant::now());
        let tensors = declare_tensors(&testbed.job, self.args.rows.unwrap_or(4096))?;
        let (value, seconds) = (testbed.cpu_seconds()? - before, start.elapsed().as_secs_f64());
        check_tensors(&testbed.job, &tensors, 0)?;
        ensure!(testbed.settled()?.moved_bytes == 0, "a server was taken for dead");
        Ok(Outcome {
            value,
            unit: "s",
            more: json!({ "elapsed_s": seconds, "server_mib": testbed.peak_resident()? / f64::from(1 << 20) }),
        })
    }

    pub(super) fn tensors500(&self) -> Result<Outcome> {
        let testbed = self.testbed(1)?;
        let (job, tensors, mut pulled) = (&testbed.job, declare_tensors(&testbed.job, 500)?, Vec::new());
        let pulls = Vec::from_iter(tensors.iter().map(Pull::tensor));
        let pushes = Vec::from_iter(tensors.iter().map(|tensor| Push::tensor(tensor, &[-1.0; TENSOR_LEN])));
        let (value, steps) = self.cpu_ms_per_round(&testbed, || {
            job.pull_into(&pulls, &mut pulled).wait()?;
            job.push(&pushes).wait()?;
            Ok(job.step().wait()?)
        })?;
        check_tensors(job, &tensors, steps)?;
        Ok(Outcome { value, unit: "ms", more: json!({}) })
    }
}
