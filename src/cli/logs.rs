//! Logs on stderr, for people or as JSON lines.

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::time::SystemTime;

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    /// One object a line, with `timestamp`, `level` and `message`
    Json,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

/// Sets up logging at `level`, unless `PARAMESH_LOG` overrides it.
pub fn start(format: Format, level: &str) {
    let filter =
        EnvFilter::try_from_env("PARAMESH_LOG").unwrap_or_else(|_| EnvFilter::new(format!("warn,paramesh={level}")));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    let logs = logs.with_writer(std::io::stderr);
    let _ = match FORMAT.get_or_init(|| format) {
        Format::Text => logs.with_ansi(std::io::stderr().is_terminal()).try_init(),
        Format::Json => logs.json().flatten_event(true).try_init(),
    };
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Prints the error that ended the command on one line, whatever the log level.
pub fn report(error: &anyhow::Error) {
    let message = format!("{error:#}").replace('\n', " ");
    if is_json() {
        let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        eprintln!("{}", serde_json::json!({ "timestamp": timestamp, "level": "ERROR", "message": message }));
    } else {
        eprintln!("error: {message}");
    }
}
