//! Reports what a node's actors and threads are doing, for `paramesh stacks`. Native stacks come from running elfutils'
//! `eu-stack` on this process, which needs neither a signal handler nor any help from a stuck thread.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use paramesh_actors::Activity;
use paramesh_messages::{ActorStatus, Stacks};
use tokio::sync::oneshot;

/// After this long, `eu-stack` is stopped, and what it has printed is used.
const TIMEOUT: Duration = Duration::from_secs(8);
/// The output of `eu-stack` is truncated to this size.
const MAX_BYTES: u64 = 4 << 20;

/// A node's actors.
#[derive(Clone, Default)]
pub struct Actors(Arc<Mutex<Vec<Watched>>>);

/// An actor's name, its thread's name, and the record of what it is doing.
type Watched = (&'static str, String, Activity);

impl Actors {
    /// Registers an actor that runs on the current thread, and returns the handle in which it records its activity.
    pub fn add(&self, actor: &'static str) -> Activity {
        let (thread, activity) = (std::thread::current().name().unwrap_or_default().into(), Activity::default());
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push((actor, thread, activity.clone()));
        activity
    }

    pub async fn stacks(self) -> Stacks {
        let mut stacks = Stacks::default();
        for (name, thread, activity) in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let (message, age, busy) = activity.latest().unwrap_or(("start", Duration::ZERO, false));
            let mut actor = ActorStatus::default();
            (actor.actor, actor.thread, actor.message) = ((*name).into(), thread.clone(), message.into());
            (actor.busy, actor.age_seconds) = (busy, age.as_secs_f64());
            stacks.actors.push(actor);
        }
        stacks.actors.sort_by(|one, other| one.thread.cmp(&other.thread));
        let (sender, read) = oneshot::channel();
        let _ = std::thread::Builder::new().name("paramesh-stacks".into()).spawn(|| sender.send(read_threads()));
        let read = read.await.unwrap_or_else(|_| Err(io::Error::other("no thread could be started")));
        stacks.threads = read.unwrap_or_else(|error| {
            format!("no native stacks: cannot run eu-stack, of the package elfutils, on this node: {error}")
        });
        stacks
    }
}

fn read_threads() -> io::Result<String> {
    // A thread can have only one ptrace tracer, so run one `eu-stack` at a time.
    static TRACING: Mutex<()> = Mutex::new(());
    let _alone = TRACING.lock();
    // Under Yama, a process has to allow its children to trace it. Without Yama this fails, and is not needed.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::ProcessID(rustix::process::getpid()));

    // Collect the output in a file. `eu-stack` briefly stops this thread too, which then could not drain a pipe.
    let (mut output, start) = (tempfile::tempfile()?, Instant::now());
    let mut command = Command::new("eu-stack");
    command.args(["--raw", "-n", "64", "-p", &std::process::id().to_string()]).env_remove("DEBUGINFOD_URLS");
    let mut child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    while child.try_wait()?.is_none() {
        if start.elapsed() > TIMEOUT {
            child.kill()?;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let demangled = |line: &str| match line.rsplit_once(' ') {
        Some((frame, symbol)) => format!("{frame} {:#}\n", rustc_demangle::demangle(symbol)),
        None => format!("{line}\n"),
    };
    let named = |line: &str| {
        let thread = line.strip_prefix("TID ")?.strip_suffix(':')?;
        let name = std::fs::read_to_string(format!("/proc/self/task/{thread}/comm")).ok()?;
        Some(format!("\nthread {thread} ({}):\n", name.trim_end()))
    };
    Ok(String::from_utf8_lossy(&bytes).lines().map(|line| named(line).unwrap_or_else(|| demangled(line))).collect())
}
