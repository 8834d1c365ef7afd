//! Which run a cluster or a checkpoint holds, so that other data or options are never mixed into its model.

use anyhow::Result;
use paramesh_runtime::{Job, Sgd, Table};

/// A table of one row, written by the run's first worker and kept in its checkpoints: the bytes of the run's
/// fingerprint, then of its first step. That step is not 0 on a cluster that has done other work.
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
