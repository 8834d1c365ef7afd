//! `paramesh launch`: runs this process as the scheduler, a server or a worker, in the role that an external launcher
//! such as torchrun or Slurm has assigned to it.

use std::ffi::OsString;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytesize::ByteSize;
use clap::Args;
use futures_util::future::{OptionFuture, try_join};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use paramesh::internal::{
    Assignment, Environment, LaunchRole, ListenAt, advertised, from_spec, join, resolve, resolve_any, split,
};
use paramesh::{Admin, Controller, Role, Scheduler, ServerConfig};
use serde_json::json;

use super::options::{ClusterArgs, HTTP_OFF, WorkerLoss, with_http};
use super::signals::{Signals, Stop, block_on};
use super::{CommandFailed, UsageError, paddle, print};

/// After its worker has exited, how long this process waits for the scheduler to say whether that worker ever joined.
const PATIENCE: Duration = Duration::from_secs(10);
/// When this process must exit, how long it waits for its scheduler to end the job. It then waits up to this long again
/// for the nodes to be told.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(
    after_help = "The role comes from the first of these that is present: --cs, TF_CONFIG, MS_ROLE, TRAINING_ROLE, \
    DMLC_ROLE, RANK with WORLD_SIZE, SLURM_PROCID. A flag, and then a PARAMESH_ variable, overrides what that says.\n\n\
    Example:\n  srun --nodes 4 --ntasks-per-node 2 paramesh launch --replicas 2 -- python train.py"
)]
pub struct LaunchArgs {
    /// TensorFlowOnYARN's cluster spec: JSON in base64
    #[arg(long, alias = "cluster_spec", value_name = "SPEC", requires_all = ["jn", "ti"])]
    cs: Option<String>,
    /// This process's job in the spec: ps, chief, master, worker or evaluator
    #[arg(long, alias = "job_name", value_name = "JOB", requires = "cs")]
    jn: Option<String>,
    /// Its index in that job
    #[arg(long, alias = "task_index", value_name = "I", requires = "cs")]
    ti: Option<u32>,
    /// The scheduler's address; with one, torchrun and Slurm start only workers
    #[arg(long, env = "PARAMESH_SCHEDULER", value_name = "ADDR")]
    scheduler: Option<String>,
    /// A worker's rank
    #[arg(long, env = "PARAMESH_RANK", value_name = "I")]
    rank: Option<u32>,
    /// This node's name
    #[arg(long, env = "PARAMESH_NODE_ID", value_name = "ID")]
    node_id: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Where the scheduler serves HTTP, or `off` [default: 127.0.0.1:7401 if its own port is 7400, else a free port]
    #[arg(long, env = "PARAMESH_HTTP", value_name = "ADDR")]
    http: Option<String>,
    /// Where the scheduler keeps its state
    #[arg(long, env = "PARAMESH_STATE", value_name = "DIR")]
    state: Option<PathBuf>,
    /// Shards for each server
    #[arg(long, env = "PARAMESH_THREADS", value_name = "K", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// The memory limit of each server, such as 512MiB
    #[arg(long, env = "PARAMESH_MEMORY_LIMIT", value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// How long a server's handover may take
    #[arg(long, env = "PARAMESH_DRAIN_TIMEOUT", value_name = "D", default_value = "2m", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    /// The host by which other nodes reach this one's server
    #[arg(long, env = "PARAMESH_ADVERTISE", value_name = "HOST")]
    advertise: Option<String>,
    /// What a worker runs; servers and the scheduler ignore it
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Rewrites TensorFlowOnYARN's single-dash flags, such as `-cs`, with two dashes, so that clap accepts them.
pub fn with_two_dashes(mut args: Vec<OsString>) -> Vec<OsString> {
    let flags = args.iter_mut().skip_while(|arg| *arg != "launch").take_while(|arg| *arg != "--");
    for flag in flags {
        let text = flag.to_string_lossy().into_owned();
        if matches!(text.split('=').next(), Some("-cs" | "-jn" | "-ti" | "-cluster_spec" | "-job_name" | "-task_index"))
        {
            *flag = format!("-{text}").into();
        }
    }
    args
}

impl LaunchArgs {
    fn assignment(&self) -> Result<Assignment> {
        let has_scheduler = self.scheduler.is_some();
        let (Some(spec), Some(job), Some(index)) = (&self.cs, &self.jn, self.ti) else {
            let none = "no launcher has given this process a role: there is no --cs, TF_CONFIG, MS_ROLE, TRAINING_ROLE, \
                DMLC_ROLE, RANK with WORLD_SIZE, or SLURM_PROCID";
            return Ok(Environment::REAL.assignment(has_scheduler)?.ok_or_else(|| UsageError(none.into()))?);
        };
        let spec = URL_SAFE_NO_PAD.decode(spec.trim_end_matches('=').replace('+', "-").replace('/', "_"));
        let spec = spec.map_err(|error| UsageError(format!("--cs is not base64: {error}")))?;
        let spec = serde_json::from_slice(&spec).map_err(|error| UsageError(format!("--cs is not JSON: {error}")))?;
        Ok(from_spec("--cs", &spec, job, index, has_scheduler)?)
    }

    fn worker(&self, assignment: &Assignment, scheduler: &str) -> Result<Command> {
        let Some((program, args)) = self.command.split_first() else {
            bail!(UsageError("this process is a worker, and needs a COMMAND after --".into()));
        };
        let mut command = Command::new(program);
        super::security::pass_on(&mut command);
        command.args(args).env("PARAMESH_SCHEDULER", scheduler).env("PARAMESH_JOB", &self.cluster.job);
        command.envs(assignment.rank.map(|rank| ("PARAMESH_RANK", rank.to_string())));
        command.envs(assignment.node_id.as_ref().map(|id| ("PARAMESH_NODE_ID", id)));
        command.envs((assignment.role == LaunchRole::Observer).then_some(("PARAMESH_ROLE", "observer")));
        Ok(command)
    }

    fn start_scheduler(&self, assignment: &Assignment, address: &str) -> Result<(Scheduler, Option<SocketAddr>)> {
        let (host, port) = split(address).ok_or_else(|| UsageError(format!("{address:?} is not one host:port")))?;
        let mut builder = self.cluster.builder().listen(listening(host, port)).exit_when_done(true);
        builder = builder.servers(self.cluster.servers.map_or(assignment.servers.clone(), Ok)?);
        builder = builder.workers(self.cluster.workers.map_or(assignment.workers.clone(), Ok)?);
        if let Some(state) = &self.state {
            builder = builder.state(state);
        }
        let http = self.http.clone().unwrap_or_else(|| match assignment.role {
            LaunchRole::Scheduler { http_port: Some(0) } => HTTP_OFF.into(),
            LaunchRole::Scheduler { http_port: Some(port) } => join("127.0.0.1", port),
            // Jobs that share a machine have different scheduler ports. Only the one on the default port gets the
            // default HTTP port, so that they do not collide.
            _ => join("127.0.0.1", if port == 7400 { 7401 } else { 0 }),
        });
        let scheduler = with_http(builder, &http).start()?;
        let http = scheduler.http_address();
        Ok((scheduler, http))
    }

    /// Starts a server. Its first shard listens on `port`, and the others on free ports.
    fn start_server(&self, assignment: &Assignment, scheduler: &str, host: &str, port: u16) -> Result<Controller> {
        let host = self.advertise.as_deref().unwrap_or(host);
        let listen = (0..self.threads).map(|shard| listening(host, if shard == 0 { port } else { 0 }));
        let mut config = ServerConfig::new(scheduler).job_name(&self.cluster.job).listen(listen).advertise(host);
        config = config.drain_timeout(self.drain_timeout).connect_timeout(self.cluster.formation_timeout);
        // When the server is colocated with a worker, the assigned id and rank belong to the worker.
        if let LaunchRole::Server(_) = assignment.role {
            config = config.assigned(assignment.rank, assignment.node_id.clone());
        }
        if let Some(limit) = self.memory_limit {
            config = config.memory_limit(limit.as_u64());
        }
        Ok(Controller::start(config)?)
    }
}

/// Returns the address to listen on in order to be reachable at `host`: its own IP if that belongs to this machine, and
/// otherwise all interfaces.
fn listening(host: &str, port: u16) -> String {
    let found = resolve(&join(host, port)).unwrap_or_default();
    match found.iter().find(|address| UdpSocket::bind((address.ip(), 0)).is_ok()) {
        Some(local) => local.to_string(),
        None => join(if found.first().is_some_and(SocketAddr::is_ipv6) { "::" } else { "0.0.0.0" }, port),
    }
}

/// The host and the first port of a server.
fn locate(place: &ListenAt, scheduler: &str) -> Result<(String, u16)> {
    let address = match place {
        ListenAt::Listed(address) => address.clone(),
        ListenAt::Host(host) => join(host, 0),
        ListenAt::Interface(name) => join(&paddle::interface("DMLC_INTERFACE", name)?.to_string(), 0),
        ListenAt::Route => advertised(([0, 0, 0, 0], 0).into(), None, resolve_any(scheduler)?)?,
    };
    split(&address).map(|(host, port)| (host.into(), port)).with_context(|| format!("{address:?} is not an address"))
}

fn is_same(one: &str, other: &str) -> bool {
    let found = resolve(one).unwrap_or_default();
    one == other || resolve(other).is_ok_and(|others| others.iter().any(|address| found.contains(address)))
}

pub fn launch(args: LaunchArgs) -> Result<()> {
    let mut assignment = args.assignment()?;
    let is_worker = matches!(assignment.role, LaunchRole::Worker | LaunchRole::Colocated { .. });
    assignment.rank = args.rank.filter(|_| is_worker).or(assignment.rank);
    assignment.node_id = args.node_id.clone().or(assignment.node_id);
    let address = args.scheduler.clone().map_or(assignment.scheduler.clone(), Ok)?;
    if args.scheduler.is_none() {
        // Only the scheduler uses the counts, but a mistake in them should stop every process.
        args.cluster.servers.map_or(assignment.servers.clone(), Ok)?;
        args.cluster.workers.map_or(assignment.workers.clone(), Ok)?;
    }
    let (has_scheduler, place) = match &assignment.role {
        LaunchRole::Scheduler { .. } => (true, None),
        LaunchRole::Server(place @ ListenAt::Listed(own)) => {
            (assignment.rank == Some(0) && is_same(own, &address), Some(place))
        }
        LaunchRole::Server(place) => (false, Some(place)),
        LaunchRole::Colocated { has_server, has_scheduler } if args.scheduler.is_none() => {
            (has_scheduler.clone()?, has_server.clone()?.then_some(&ListenAt::Route))
        }
        _ => (false, None),
    };
    let runs_command = is_worker || assignment.role == LaunchRole::Observer;
    let mut worker = runs_command.then(|| args.worker(&assignment, &address)).transpose()?;
    if let Some(worker) = worker.as_mut().filter(|_| !has_scheduler && place.is_none()) {
        return Err(worker.exec()).with_context(|| format!("cannot run {:?}", args.command[0]));
    }
    block_on(async {
        let mut signals = Signals::listen(false)?;
        let (scheduler, http) = has_scheduler.then(|| args.start_scheduler(&assignment, &address)).transpose()?.unzip();
        let server = place.map(|place| {
            let (host, port) = locate(place, &address)?;
            args.start_server(&assignment, &address, &host, if has_scheduler { 0 } else { port })
        });
        let nodes = Nodes { scheduler, server: server.transpose()?, address, keeps_state: args.state.is_some() };
        let shards = nodes.server.as_ref().map_or(&[][..], Controller::addresses);
        let listen = nodes.scheduler.as_ref().map(Scheduler::address).or(shards.first().copied());
        let node_id = nodes.server.as_ref().map_or("scheduler", Controller::node_id);
        print(json!({ "listen": listen, "shards": shards, "http": http, "node_id": node_id }))?;
        match worker {
            Some(worker) => {
                nodes.serve_beside(worker, assignment.rank, args.cluster.on_worker_loss, &mut signals).await
            }
            None => nodes.serve(&mut signals).await,
        }
    })
}

/// The server and the scheduler that run in this process, if any.
struct Nodes {
    server: Option<Controller>,
    scheduler: Option<Scheduler>,
    address: String,
    keeps_state: bool,
}

impl Nodes {
    async fn finished(&self) -> paramesh::Result<()> {
        let server = async { OptionFuture::from(self.server.as_ref().map(Controller::finished)).await.transpose() };
        let scheduler =
            async { OptionFuture::from(self.scheduler.as_ref().map(Scheduler::finished)).await.transpose() };
        try_join(scheduler, server).await.map(drop)
    }

    /// Ends the job if this process hosts a scheduler with no saved state. The job cannot survive that scheduler's
    /// exit, and the other nodes should not wait for it.
    async fn abandon(&self) {
        if let Some(scheduler) = &self.scheduler
            && !self.keeps_state
            && let Ok(admin) = Admin::connect(&self.address, SHUTDOWN_TIMEOUT)
            && admin.stop().await.is_ok()
        {
            let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, scheduler.finished()).await;
        }
    }

    async fn serve(&self, signals: &mut Signals) -> Result<()> {
        let stop = tokio::select! {
            result = self.finished() => return Ok(result?),
            stop = signals.next() => stop,
        };
        self.abandon().await;
        match &self.server {
            Some(server) if stop == Stop::Terminate => super::nodes::drain(server, signals).await,
            _ => Ok(()),
        }
    }

    /// Runs the worker's command. After it exits, keeps the server and the scheduler running for the other workers.
    async fn serve_beside(
        &self,
        worker: Command,
        rank: Option<u32>,
        policy: WorkerLoss,
        signals: &mut Signals,
    ) -> Result<()> {
        let failed = format!("cannot run {:?}", worker.get_program());
        let mut child = tokio::process::Command::from(worker).kill_on_drop(true).spawn().context(failed)?;
        let mut stopped = false;
        let status = loop {
            tokio::select! {
                biased;
                status = child.wait() => break status?,
                Err(error) = self.finished() => bail!(error),
                stop = signals.next() => {
                    let signal = if stop == Stop::Terminate { Signal::SIGTERM } else { Signal::SIGINT };
                    let _ = child.id().map(|id| kill(Pid::from_raw(id as i32), signal));
                    stopped = true;
                }
            }
        };
        let goes_on = !stopped && (status.success() || policy == WorkerLoss::Continue);
        tokio::select! {
            biased;
            result = self.finished() => result.or_else(|error| outcome(status).and(Err(error.into())))?,
            needed = async { goes_on && self.has_joined(rank).await } => match needed {
                true => self.serve(signals).await?,
                false => self.abandon().await,
            },
        }
        outcome(status)
    }

    /// Whether the worker of `rank` ever joined the job. If it exited without joining, the cluster can never form.
    async fn has_joined(&self, rank: Option<u32>) -> bool {
        let Ok(admin) = Admin::connect(&self.address, PATIENCE) else { return false };
        let Ok(status) = admin.status().await else { return false };
        status.nodes.iter().any(|node| node.role == Role::Worker && Some(node.rank) == rank)
    }
}

/// Converts the worker's exit status to a result. As in a shell, death by a signal gives 128 plus the signal's number.
fn outcome(status: ExitStatus) -> Result<()> {
    match status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) {
        0 => Ok(()),
        code => bail!(CommandFailed(code as u8)),
    }
}
