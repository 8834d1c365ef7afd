//! A scheduler and servers as child processes, for `run` and `bench`.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::WrongCall;

/// A child that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    /// Does nothing to one that has been waited for, whose id may be another's by now.
    pub fn signal(&mut self, signal: Signal) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill(Pid::from_raw(self.0.id() as i32), signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The line that a node prints once it listens.
#[derive(serde::Deserialize)]
pub struct Bound {
    pub listen: String,
    pub http: Option<String>,
}

/// Starts nodes with this same program.
pub struct Launcher {
    pub program: Vec<OsString>,
    /// What they log, unless the environment says.
    pub log: &'static str,
}

impl Launcher {
    /// Returns once the node listens, with its address. It exits if this process dies.
    pub fn start(&self, role: &str, flags: &[String]) -> Result<(Process, String)> {
        self.start_listening(role, flags).map(|(process, bound)| (process, bound.listen))
    }

    /// The same, with all that the node says of its addresses.
    pub fn start_listening(&self, role: &str, flags: &[String]) -> Result<(Process, Bound)> {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).args([role, "--supervised"]).args(flags);
        // Its flags are all here. What the environment says is meant for this process, or for the workers.
        let inherited =
            std::env::vars_os().map(|(key, _)| key).filter(|key| key.to_string_lossy().starts_with("PARAMESH_"));
        inherited.for_each(|key| _ = command.env_remove(key));
        command.env("PARAMESH_LOG", std::env::var_os("PARAMESH_LOG").unwrap_or_else(|| self.log.into()));
        command.env("PARAMESH_LOG_FORMAT", if super::logs::is_json() { "json" } else { "text" });
        super::security::pass_on(&mut command);
        // In a group of its own, Ctrl-C does not reach it before the workers have stopped.
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        let mut process = Process(child.with_context(|| format!("cannot start a {role}"))?);

        let mut line = String::new();
        BufReader::new(process.0.stdout.take().context("its output is not piped")?).read_line(&mut line)?;
        match serde_json::from_str(&line).ok() {
            Some(bound) => Ok((process, bound)),
            None if process.0.wait()?.code() == Some(2) => bail!(WrongCall(format!("the {role} refused its settings"))),
            None => bail!("the {role} did not start"),
        }
    }
}
