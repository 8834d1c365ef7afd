//! A scheduler and servers as child processes, for `run` and `bench`.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::UsageError;

/// A child that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    /// Sends a signal, unless the child has exited. Its pid may then belong to another process.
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

/// The JSON line that a node prints on stdout once it is listening.
#[derive(serde::Deserialize)]
pub struct Bound {
    pub listen: String,
    pub http: Option<String>,
}

/// Starts nodes with this same program.
pub struct Launcher {
    pub program: Vec<OsString>,
    /// The log level of the child processes, unless `PARAMESH_LOG` is set.
    pub log: &'static str,
}

impl Launcher {
    /// Starts a node, waits until it is listening, and returns it with its address. The node exits if this process
    /// dies.
    pub fn start(&self, role: &str, flags: &[String]) -> Result<(Process, String)> {
        self.start_listening(role, flags).map(|(process, bound)| (process, bound.listen))
    }

    /// Like [`Launcher::start`], but also returns the node's HTTP address.
    pub fn start_listening(&self, role: &str, flags: &[String]) -> Result<(Process, Bound)> {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).args([role, "--supervised"]).args(flags);
        // The child is configured by its flags. Inherited `PARAMESH_` variables are for this process or the workers.
        let inherited =
            std::env::vars_os().map(|(key, _)| key).filter(|key| key.to_string_lossy().starts_with("PARAMESH_"));
        inherited.for_each(|key| _ = command.env_remove(key));
        command.env("PARAMESH_LOG", std::env::var_os("PARAMESH_LOG").unwrap_or_else(|| self.log.into()));
        command.env("PARAMESH_LOG_FORMAT", if super::logs::is_json() { "json" } else { "text" });
        super::security::pass_on(&mut command);
        // Give it its own process group, so that Ctrl-C does not reach it before the workers have stopped.
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        let mut process = Process(child.with_context(|| format!("cannot start a {role}"))?);

        let mut line = String::new();
        BufReader::new(process.0.stdout.take().context("its output is not piped")?).read_line(&mut line)?;
        match serde_json::from_str(&line).ok() {
            Some(bound) => Ok((process, bound)),
            None if process.0.wait()?.code() == Some(2) => {
                bail!(UsageError(format!("the {role} refused its settings")))
            }
            None => bail!("the {role} did not start"),
        }
    }
}
