//! The workloads that measure what a failure, a rescale or a checkpoint does to `sparse16`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;

use super::sparse::{Sparse, random_gradient, scatter};
use super::testbed::Testbed;
use super::{Bench, Outcome, Timing};
use crate::cli::UsageError;

/// Takes steps while `event` runs. Returns them with its result and its seconds.
fn during<T: Send>(sparse: &mut Sparse, event: impl FnOnce() -> Result<T> + Send) -> Result<(Timing, T, f64)> {
    std::thread::scope(|scope| {
        let event = scope.spawn(|| timed(event));
        let timing = Timing::until(|_| event.is_finished(), || sparse.step());
        let (result, seconds) = event.join().expect("the event does not panic")?;
        Ok((timing?, result, seconds))
    })
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

impl Bench {
    pub(super) fn failover(&self) -> Result<Outcome> {
        let replicas = self.args.replicas.unwrap_or(2);
        ensure!(replicas >= 2, UsageError("failover needs at least 2 replicas".into()));
        let mut testbed = Testbed::start(&self.launcher, replicas + 1, replicas)?;
        let mut sparse = Sparse::new(&testbed.job, self.sparse16(2_000_000))?;
        let usual = Timing::of(self.args.seconds / 2.0, || sparse.step())?;
        let mut victim = testbed.servers.remove(0);
        let (timing, (), seconds) = during(&mut sparse, || {
            victim.signal(if self.args.silent { Signal::SIGSTOP } else { Signal::SIGKILL });
            while testbed.admin.status().wait()?.nodes.iter().all(|node| node.alive) {
                std::thread::sleep(Duration::from_millis(10));
            }
            testbed.settled().map(drop)
        })?;
        sparse.verify(&testbed.job)?;
        let more = json!({ "usual_steps_per_second": usual.rate(), "seconds_until_repaired": seconds });
        Ok(Outcome { value: timing.longest_ms(), unit: "ms", more })
    }

    pub(super) fn rescale(&self) -> Result<Outcome> {
        let testbed = self.testbed(2)?;
        let mut sparse = Sparse::new(&testbed.job, self.sparse16(10_000_000))?;
        let usual = Timing::of(self.args.seconds, || sparse.step())?;
        let scale_out = || {
            testbed.admin.scale_out(testbed.servers.len() as u32 + 1).wait()?;
            Ok((testbed.start_server()?, testbed.settled()?))
        };
        let ((timing, (_server, status), seconds), growth) = testbed.with_growth(|| during(&mut sparse, scale_out))?;
        sparse.verify(&testbed.job)?;
        let more = json!({
            "moved_mb": status.moved_bytes as f64 / 1e6,
            "moved_mb_per_second": status.moved_bytes as f64 / 1e6 / seconds,
            "usual_steps_per_second": usual.rate(),
            "throughput_ratio": timing.rate() / usual.rate(),
            "memory_growth": growth,
        });
        // The new server holds rows, so it has to outlast the job.
        drop(testbed);
        Ok(Outcome { value: timing.longest_ms(), unit: "ms", more })
    }

    pub(super) fn checkpoint(&self) -> Result<Outcome> {
        let (testbed, shape, scratch) = (self.testbed(1)?, self.sparse16(10_000_000), tempfile::tempdir()?);
        let url = scratch.path().join("checkpoints").display().to_string();
        let save = || Ok(testbed.admin.save(&url).wait()?);
        let mut sparse = Sparse::new(&testbed.job, shape)?;
        let usual = Timing::of(self.args.seconds, || sparse.step())?;
        let ((timing, full, save_seconds), growth) = testbed.with_growth(|| during(&mut sparse, save))?;
        let plain = scratch.path().join("plain");
        let ((), write_seconds) = timed(|| write_plainly(&plain, full.bytes))?;

        // This one has every step, for the load to be checked against.
        let latest = save()?;
        let changed: Vec<_> = (0..shape.rows as u64).step_by(100).map(scatter).collect();
        sparse.tables[0].push(&changed, &random_gradient(changed.len() * shape.dim)).wait()?;
        let delta = save()?;
        drop(testbed);

        // Both read from the disk, and not from the page cache.
        let testbed = self.testbed(1)?;
        uncache(scratch.path())?;
        let (_, load_seconds) = timed(|| Ok(testbed.job.restore(&full.url).wait()?))?;
        let ((), read_seconds) = timed(|| read_plainly(&plain))?;
        drop(testbed);
        let testbed = self.testbed(1)?;
        testbed.job.restore(&latest.url).wait()?;
        sparse.verify(&testbed.job)?;

        let megabytes = full.bytes as f64 / 1e6;
        let more = json!({
            "checkpoint_mb": megabytes,
            "save_mb_per_second": megabytes / save_seconds,
            "save_ratio": write_seconds / save_seconds,
            "load_mb_per_second": megabytes / load_seconds,
            "load_ratio": read_seconds / load_seconds,
            "throughput_ratio": timing.rate() / usual.rate(),
            "memory_growth": growth,
            "delta_ratio": delta.bytes as f64 / full.bytes as f64,
        });
        Ok(Outcome { value: timing.longest_ms(), unit: "ms", more })
    }
}

fn write_plainly(path: &Path, bytes: u64) -> Result<()> {
    let (mut file, block) = (File::create(path)?, random_gradient(1 << 20));
    let block: &[u8] = bytemuck::cast_slice(&block);
    (0..bytes)
        .step_by(block.len())
        .try_for_each(|at| file.write_all(&block[..block.len().min((bytes - at) as usize)]))?;
    Ok(file.sync_all()?)
}

fn read_plainly(path: &Path) -> Result<()> {
    let (mut file, mut block) = (File::open(path)?, vec![0; 4 << 20]);
    while file.read(&mut block)? > 0 {}
    Ok(())
}

/// Drops the files under `path` from the page cache.
fn uncache(path: &Path) -> Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| uncache(&entry?.path()));
    }
    #[cfg(target_os = "linux")]
    nix::fcntl::posix_fadvise(File::open(path)?, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    Ok(())
}
