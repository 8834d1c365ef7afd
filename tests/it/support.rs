//! Real processes for tests: starting them, signalling them, and waiting for a condition.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use paramesh::{Admin, Error, Status};
use serde_json::Value;

pub const PARAMESH: &str = env!("CARGO_BIN_EXE_paramesh");
/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The command, with `words` separated by spaces.
pub fn paramesh(words: &str) -> Command {
    let mut command = Command::new(PARAMESH);
    command.args(words.split_whitespace().map(|word| if word == "paramesh" { PARAMESH } else { word }));
    command
}

/// The same, started by a shell that first runs `setup`, such as `ulimit -n 64`.
pub fn paramesh_after(setup: &str, words: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", &format!("set -e\n{setup}\nexec \"$@\""), "bash", PARAMESH]).args(paramesh(words).get_args());
    command
}

/// Runs a command that must succeed, and returns its JSON.
pub fn json(words: &str) -> Value {
    Process::spawn(&mut paramesh(&format!("--json {words}"))).succeed()
}

/// Waits until `condition` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Checks that `result` is an error of the given kind, whose text has all of `parts`.
#[track_caller]
pub fn assert_error<T>(result: paramesh::Result<T>, kind: fn(String) -> Error, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    let same_kind = std::mem::discriminant(&error) == std::mem::discriminant(&kind(String::new()));
    assert!(same_kind && parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in {error:?}");
}

/// A child that is killed when this is dropped. If the test is failing, its log is shown.
pub struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
    /// What a node printed once it was listening.
    pub bound: Value,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        let log = tempfile::NamedTempFile::new().unwrap();
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        Process { child, log, bound: Value::Null }
    }

    /// Starts a scheduler or a server, and returns once it listens.
    pub fn node(command: &mut Command) -> Process {
        let (mut process, mut line) = (Process::spawn(command), String::new());
        BufReader::new(process.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        process.bound = serde_json::from_str(&line).unwrap();
        process
    }

    pub fn address(&self) -> &str {
        self.bound["listen"].as_str().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// A figure of `/proc/PID/status`, such as `VmHWM`, in kB.
    pub fn memory_kb(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "it has already exited");
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn exit(&mut self) -> ExitStatus {
        eventually("a process to exit", || self.child.try_wait().unwrap())
    }

    /// Waits for exit code 0, and returns the rest of its output if that is JSON.
    #[track_caller]
    pub fn succeed(&mut self) -> Value {
        assert_eq!(self.exit().code(), Some(0));
        let mut output = String::new();
        self.child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        serde_json::from_str(&output).unwrap_or_default()
    }

    /// Waits for exit code `code`, and checks that the last line of its log has all of `parts`.
    #[track_caller]
    pub fn fail(&mut self, code: i32, parts: &[&str]) {
        assert_eq!(self.exit().code(), Some(code));
        let log = self.log();
        assert!(parts.iter().all(|part| log.lines().last().unwrap().contains(part)), "expected {parts:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("---- log of process {} {}\n{}", self.pid(), self.bound, self.log());
        }
    }
}

/// A scheduler with saved state and its servers, each in a process of its own.
pub struct Cluster {
    pub scheduler: Process,
    /// The server at index `i` is named `server-i`.
    pub servers: Vec<Process>,
    pub admin: Admin,
    pub address: String,
    flags: String,
    _state: tempfile::TempDir,
}

impl Cluster {
    pub fn start(servers: usize, flags: &str) -> Cluster {
        Cluster::start_after("", servers, flags)
    }

    /// `setup` is what a shell runs before it starts the scheduler.
    pub fn start_after(setup: &str, servers: usize, flags: &str) -> Cluster {
        let state = tempfile::tempdir().unwrap();
        let count = if servers > 0 { format!("--servers {servers}") } else { String::new() };
        let flags = format!("{count} --state {} {flags}", state.path().display());
        // On an address of its own, no other test can take its port while it is down.
        let listen = format!("127.{}.{}.1:0", fastrand::u8(1..), fastrand::u8(..));
        let listen = if cfg!(target_os = "linux") { &listen } else { "127.0.0.1:0" };
        let scheduler = Process::node(&mut paramesh_after(
            setup,
            &format!("scheduler --listen {listen} --http 127.0.0.1:0 {flags}"),
        ));
        let address = scheduler.address().to_owned();
        let admin = Admin::connect(&address, PATIENCE).unwrap();
        let mut cluster = Cluster { scheduler, servers: Vec::new(), admin, address, flags, _state: state };
        (0..servers).for_each(|_| cluster.add_server(""));
        cluster
    }

    pub fn add_server(&mut self, flags: &str) {
        self.add_server_after("", flags);
    }

    pub fn add_server_after(&mut self, setup: &str, flags: &str) {
        let words = format!("server --scheduler {} --node-id server-{} {flags}", self.address, self.servers.len());
        self.servers.push(Process::node(&mut paramesh_after(setup, &words)));
    }

    pub fn restart_scheduler(&mut self) {
        self.scheduler.signal(Signal::SIGKILL);
        self.scheduler.exit();
        self.scheduler = Process::node(&mut paramesh(&format!(
            "scheduler --listen {} --http 127.0.0.1:0 {}",
            self.address, self.flags
        )));
    }

    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&Status) -> bool) -> Status {
        eventually(what, || Some(self.admin.status().wait().unwrap()).filter(&condition))
    }

    /// Waits until `status` says something with these words.
    #[track_caller]
    pub fn until_it_says(&self, words: &str) -> Status {
        self.until(words, |status| status.waiting.iter().any(|line| line.contains(words)))
    }

    /// Waits until the cluster is whole, with this many live servers.
    #[track_caller]
    pub fn settled(&self, servers: usize) -> Status {
        self.until("the cluster to settle", |status| status.is_settled() && status.staying_servers() == servers)
    }
}

/// Whether `program` is installed. CI must have it.
pub fn has(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    assert!(found || std::env::var("CI").as_deref() != Ok("true"), "{program} is missing; .ci/run installs it");
    if !found {
        skip(&format!("no {program}"));
    }
    found
}

/// Says that a test, or the rest of one, cannot run here.
pub fn skip(reason: &str) {
    // Not `eprintln!`, which the test harness would swallow.
    std::io::Write::write_all(&mut std::io::stderr(), format!("SKIPPED: {reason}\n").as_bytes()).unwrap();
}
