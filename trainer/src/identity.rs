//! Records which training run a cluster or a checkpoint belongs to, so that a worker with different data or options
//! cannot train the same model.

use anyhow::Result;
use paramesh_runtime::{Job, Sgd, Table};

/// A table of one row that identifies the run. The first worker writes it, and it is saved in checkpoints. The row
/// holds the run's fingerprint and then its first step, one byte in each float. The first step is not 0 if the cluster
/// did other work before this run.
pub struct Identity {
    table: Table,
    fingerprint: u64,
}

impl Identity {
    pub fn declare(job: &Job, fingerprint: u64) -> Result<Self> {
        let row = [fingerprint, job.clock()].map(|number| number.to_le_bytes().map(f32::from));
        let table = job.table("train.identity").dim(16).optimizer(Sgd::new(1.0)).first_values(row.as_flattened());
        Ok(Self { table: table.wait()?, fingerprint })
    }

    /// The step at which the run began, or `None` if the cluster holds another run.
    pub fn first_step(&self) -> Result<Option<u64>> {
        let row = self.table.pull(&[0]).wait()?;
        let number = |start: usize| u64::from_le_bytes(std::array::from_fn(|byte| row[start + byte] as u8));
        Ok((number(0) == self.fingerprint).then(|| number(8)))
    }
}
