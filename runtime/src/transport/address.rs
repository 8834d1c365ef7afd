//! Resolves addresses, listens on them, and chooses the one to advertise to other nodes.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::{Error, Result};

/// Resolves `host:port` to at least one address, with IPv4 addresses first.
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let mut found: Vec<_> = match address.to_socket_addrs() {
        Ok(found) => found.collect(),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            return Err(Error::Invalid(format!("{address:?} is not an address: write host:port, or [::1]:port")));
        }
        Err(error) => return Err(Error::Failed(format!("cannot resolve {address:?}: {error}"))),
    };
    found.sort_by_key(SocketAddr::is_ipv6);
    if found.is_empty() { Err(Error::Failed(format!("{address:?} resolves to nothing"))) } else { Ok(found) }
}

/// Resolves a comma-separated list of schedulers to the first address found. A name that does not resolve is skipped,
/// because a scheduler that is down may have no DNS entry. A malformed entry is an error.
pub fn resolve_any(list: &str) -> Result<SocketAddr> {
    let mut found: Vec<_> = list.split(',').map(|address| resolve(address.trim()).map(|found| found[0])).collect();
    found.sort_by_key(|found| (!matches!(found, Err(Error::Invalid(_))), found.is_err()));
    found.swap_remove(0)
}

pub(super) fn socket(address: SocketAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    // BBR congestion control paces packets even on loopback, which halves throughput. Use reno if it is allowed.
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// Listens on `address`. Returns the listener and the bound address, which has the actual port.
pub fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listen = || {
        let socket = socket(address)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        let listener = TcpListener::from(socket);
        listener.local_addr().map(|bound| (listener, bound))
    };
    listen().map_err(|error| Error::Failed(format!("cannot listen on {address}: {error}")))
}

/// Returns the address at which other nodes should dial a listener. Its host is `host` if that is given, and otherwise
/// the bound IP. For a listener on all interfaces, it is the local IP that routes to the scheduler.
pub fn advertised(mut bound: SocketAddr, host: Option<&str>, scheduler: SocketAddr) -> Result<String> {
    if let Some(host) = host {
        let bare = host.trim_matches(['[', ']']);
        let address = match bare.parse() {
            Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
            Err(_) if host.contains(':') => {
                return Err(Error::Invalid(format!("advertise a host alone, not {host:?}")));
            }
            Err(_) => format!("{host}:{}", bound.port()),
        };
        return resolve(&address).map(|_| address);
    }
    if bound.ip().is_unspecified() {
        // Connecting a UDP socket only looks up the route.
        let any = if scheduler.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let route =
            UdpSocket::bind(any).and_then(|socket| socket.connect(scheduler).and_then(|()| socket.local_addr()));
        bound.set_ip(route.map_err(|error| Error::Failed(format!("there is no route to {scheduler}: {error}")))?.ip());
    }
    Ok(bound.to_string())
}
