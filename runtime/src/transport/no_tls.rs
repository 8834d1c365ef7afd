//! A stub that replaces `tls.rs` in a build without the `tls` feature.

use std::io;
use std::path::PathBuf;

use tokio::net::TcpStream;

use crate::{Error, Result};

pub type Stream = TcpStream;

pub enum Tls {}

impl Tls {
    pub fn load(_: &[PathBuf; 3]) -> Result<Tls> {
        Err(Error::Invalid("this build has no TLS: it needs the Cargo feature `tls`".into()))
    }

    pub async fn wrap(&self, _: TcpStream, _accepted: bool) -> io::Result<Stream> {
        match *self {}
    }

    pub async fn accept_http(&self, _: TcpStream) -> io::Result<(Stream, bool)> {
        match *self {}
    }
}
