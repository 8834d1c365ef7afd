//! A benchmark's cluster: each server in a process of its own, and one worker in this one.

use std::time::Duration;

use anyhow::{Context, Result};
use paramesh::{Admin, Job, Scheduler, Status};

use crate::cli::processes::{Launcher, Process};

pub struct Testbed<'a> {
    pub job: Job,
    pub admin: Admin,
    pub servers: Vec<Process>,
    launcher: &'a Launcher,
    scheduler: Scheduler,
}

impl<'a> Testbed<'a> {
    pub fn start(launcher: &'a Launcher, servers: u32, replicas: u32) -> Result<Testbed<'a>> {
        let servers = servers.max(replicas);
        let scheduler = Scheduler::builder().listen("127.0.0.1:0").servers(servers).replicas(replicas).start()?;
        let address = scheduler.address().to_string();
        let servers = (0..servers).map(|_| start_server(launcher, &scheduler)).collect::<Result<_>>()?;
        let (job, admin) =
            (Job::builder(&address).connect().wait()?, Admin::connect(&address, Duration::from_secs(30))?);
        Ok(Testbed { job, admin, servers, launcher, scheduler })
    }

    pub fn start_server(&self) -> Result<Process> {
        start_server(self.launcher, &self.scheduler)
    }

    pub fn settled(&self) -> Result<Status> {
        Ok(self.admin.settled(Duration::from_secs(600), |_| {}).wait()?)
    }

    /// Each server's resident bytes.
    pub fn resident(&self) -> Result<Vec<f64>> {
        self.servers.iter().map(|server| memory(server, "VmRSS:")).collect()
    }

    /// Runs `work`, and returns with its result the most that any server's memory grew meanwhile, as a share.
    pub fn with_growth<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        for server in &self.servers {
            std::fs::write(format!("/proc/{}/clear_refs", server.0.id()), "5")
                .context("cannot reset a server's peak memory")?;
        }
        let (before, result) = (self.resident()?, work()?);
        let growths =
            self.servers.iter().zip(before).map(|(server, before)| Ok(memory(server, "VmHWM:")? / before - 1.0));
        Ok((result, growths.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max)))
    }
}

impl Drop for Testbed<'_> {
    fn drop(&mut self) {
        let _ = self.admin.stop().wait();
    }
}

fn start_server(launcher: &Launcher, scheduler: &Scheduler) -> Result<Process> {
    Ok(launcher.start("server", &[format!("--scheduler={}", scheduler.address())])?.0)
}

fn memory(process: &Process, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id()))
        .context("measuring memory needs Linux's /proc")?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Ok(1024.0 * kibibytes.with_context(|| format!("the server's status has no {field}"))?)
}
