//! The flags for tokens and TLS, which every command takes.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::Args;

use paramesh::internal::{FROM_COMMAND_LINE, SecuritySettings};

// clap does not read the environment variables for these flags. It would show their values in `--help`, and let them
// conflict with flags.
#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct SecurityArgs {
    /// A secret that all nodes share; other users of this machine can see a flag [env: PARAMESH_TOKEN]
    #[arg(long, global = true, value_name = "SECRET", allow_hyphen_values = true)]
    token: Option<String>,
    /// A file that holds the token [env: PARAMESH_TOKEN_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// This node's certificate, for mutual TLS on every connection [env: PARAMESH_TLS_CERT]
    #[arg(long, global = true, value_name = "PEM")]
    tls_cert: Option<PathBuf>,
    /// Its private key [env: PARAMESH_TLS_KEY]
    #[arg(long, global = true, value_name = "PEM")]
    tls_key: Option<PathBuf>,
    /// The authority that has signed all nodes' certificates [env: PARAMESH_TLS_CA]
    #[arg(long, global = true, value_name = "PEM")]
    tls_ca: Option<PathBuf>,
    /// Listen beyond loopback even with no token and no TLS [env: PARAMESH_INSECURE]
    #[arg(long, global = true)]
    insecure: bool,
}

impl SecurityArgs {
    /// Combines these flags with the environment, and makes the result the default for every node in this process.
    pub fn adopt(self) -> Result<()> {
        let SecurityArgs { token, token_file, tls_cert, tls_key, tls_ca, insecure } = self;
        let given = SecuritySettings { token, token_file, tls: [tls_cert, tls_key, tls_ca], insecure };
        let _ = FROM_COMMAND_LINE.set(given.or_env()?.check()?);
        Ok(())
    }
}

/// Passes the security settings to a child process in its environment, which other users cannot read, unlike flags.
pub fn pass_on(command: &mut Command) {
    let Some(security) = FROM_COMMAND_LINE.get() else { return };
    command.env_remove("PARAMESH_TOKEN_FILE").envs(security.to_env());
}
