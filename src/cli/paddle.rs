//! Compatibility with the flags of Paddle's pserver, which describe a server's shards by network interfaces and numbers
//! of ports.

use std::net::IpAddr;

use anyhow::{Result, bail};
use clap::Args;
use paramesh::ServerConfig;
use paramesh::internal::{join, split};

use super::UsageError;

const DEFAULT_PORT: u16 = 20134;

#[derive(Args)]
#[command(next_help_heading = "Paddle's flags", rename_all = "snake_case")]
pub struct PaddleArgs {
    /// The first port on each interface [default: 20134]
    #[arg(long, conflicts_with = "threads")]
    port: Option<u16>,
    /// Shards on each interface, on consecutive ports [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "threads")]
    ports_num: Option<u16>,
    /// More shards on each interface; all shards are alike [default: 0]
    #[arg(long, value_name = "N", conflicts_with = "threads")]
    ports_num_for_sparse: Option<u16>,
    /// The interfaces to listen on, such as eth0,eth1 [default: the host of --listen]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', conflicts_with_all = ["listen", "threads"])]
    nics: Vec<String>,
    /// Accepted and unused, since the scheduler counts the workers
    #[arg(long, value_name = "M")]
    num_gradient_servers: Option<u32>,
    /// The transport
    #[arg(long, value_name = "KIND", value_parser = ["tcp"])]
    rdma_tcp: Option<String>,
}

impl PaddleArgs {
    /// Sets the listen addresses and the thread count from Paddle's port and interface flags, if any of them is given.
    pub fn apply(&self, config: ServerConfig, listen: &[String]) -> Result<ServerConfig> {
        if self.port.or(self.ports_num).or(self.ports_num_for_sparse).is_none() && self.nics.is_empty() {
            return Ok(config);
        }
        let port = self.port.unwrap_or(DEFAULT_PORT);
        let mut addresses = Vec::new();
        for name in self.nics.iter().filter(|name| !name.is_empty()) {
            addresses.push(join(&interface("--nics", name)?.to_string(), port));
        }
        for address in listen {
            addresses.push(match (split(address), self.port) {
                (None, _) => join(address, port),
                (Some((host, 0)), _) => join(host, port),
                (Some((_, own)), Some(port)) if own != port => {
                    bail!(UsageError(format!("--listen {address} and --port {port} disagree")))
                }
                _ => address.clone(),
            });
        }
        addresses.extend(addresses.is_empty().then(|| join("127.0.0.1", port)));
        let shards = u32::from(self.ports_num.unwrap_or(1)) + u32::from(self.ports_num_for_sparse.unwrap_or(0));
        if shards == 0 {
            bail!(UsageError("--ports_num and --ports_num_for_sparse are both 0".into()));
        }
        Ok(config.listen(addresses).threads(shards))
    }
}

/// Returns the IPv4 address of the network interface `name`. `source` is the flag or variable to name in an error.
pub fn interface(source: &str, name: &str) -> Result<IpAddr> {
    let mut found = nix::ifaddrs::getifaddrs()?.filter(|interface| interface.interface_name == name);
    match found.find_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip())) {
        Some(ip) => Ok(ip.into()),
        None => bail!(UsageError(format!("{source}: this machine has no interface {name:?} with an IPv4 address"))),
    }
}
