//! The handshake that opens a connection: TLS if it is configured, a fixed-size greeting from each end, and token
//! authentication. No frame is read until it has succeeded.
//!
//! With a token, each greeting carries a random challenge. The dialer sends an HMAC of both greetings, keyed with the
//! token, and the accepting end sends its own only if the dialer's is right. So the token is never sent, a recorded
//! proof cannot be replayed, and an unauthenticated dialer gets nothing to test guesses against.

use std::io::ErrorKind;
use std::ops::Range;
use std::time::Duration;

use hmac_sha256::HMAC;
use paramesh_actors::Caller;
use paramesh_messages::wire::{self, ALIGNMENT};
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use uuid::Uuid;

use super::tcp::Failure;
use super::tls;
use crate::resources::{DescriptorHeadroom, note_refusal};
use crate::transport::Credentials;

/// The bytes of a greeting that hold the challenge. They are all zeros if there is no token.
const CHALLENGE: Range<usize> = 16..32;
/// The byte of a dialer's greeting that is set if the dialer is a [`Caller::Newcomer`].
const IS_NEWCOMER: usize = 12;
/// The byte of the accepting end's greeting that is set if it refuses the dialer for lack of file descriptors.
const IS_REFUSED: usize = 13;
/// The first byte of a TLS alert, and of a TLS handshake.
const TLS_RECORDS: [u8; 2] = [21, 22];
/// The idle time before TCP keepalive probes start. They detect a peer whose machine died without closing the socket.
const KEEPALIVE: Duration = Duration::from_secs(60);

type Block = [u8; ALIGNMENT];

#[derive(Clone, Copy)]
pub enum End {
    Dialing(Caller),
    Accepting(DescriptorHeadroom),
}

pub enum Connection {
    Plain(TcpStream),
    Encrypted(Box<tls::Stream>),
}

pub async fn open(mut stream: TcpStream, end: End, credentials: &Credentials) -> Result<Connection, Failure> {
    stream.set_nodelay(true)?;
    socket2::SockRef::from(&stream).set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))?;
    let token = credentials.token.as_deref();
    let Some(tls) = &credentials.tls else {
        return greet(&mut stream, end, token).await.map(|()| Connection::Plain(stream));
    };
    let opening = async {
        let mut stream = Box::new(tls.wrap(stream, matches!(end, End::Accepting(_))).await?);
        greet(&mut stream, end, token).await.map(|()| Connection::Encrypted(stream))
    };
    // A dialer hears that its certificate was refused only when it reads the greeting.
    opening.await.map_err(|failure| match failure {
        Failure::Io(error) if error.kind() == ErrorKind::InvalidData => Failure::Denied(format!(
            "TLS failed ({error}); both ends need TLS, with certificates that the other's --tls-ca has signed"
        )),
        other => other,
    })
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), block: &Block) -> std::io::Result<()> {
    stream.write_all(block).await?;
    stream.flush().await
}

async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    end: End,
    token: Option<&str>,
) -> Result<(), Failure> {
    let denied = |reason: &str| Err(Failure::Denied(reason.into()));
    let mut ours = wire::greeting();
    if token.is_some() {
        ours[CHALLENGE].copy_from_slice(Uuid::new_v4().as_bytes());
    }
    ours[IS_NEWCOMER] = matches!(end, End::Dialing(Caller::Newcomer)).into();
    let accepted = matches!(end, End::Accepting(_));
    // An end that is short of descriptors reads the dialer's greeting first, to decide whether to refuse it.
    let is_short = matches!(end, End::Accepting(DescriptorHeadroom::MembersOnly | DescriptorHeadroom::FilesOnly));
    // A send error is reported only after the read: if the peer has already closed, what it sent may explain why.
    let sent = if is_short { Ok(()) } else { send(stream, &ours).await };
    let (mut theirs, mut received) = ([0; ALIGNMENT], 0);
    while received < theirs.len() {
        match stream.read(&mut theirs[received..]).await? {
            0 => return Err(Failure::Ended),
            _ if TLS_RECORDS.contains(&theirs[0]) => return denied("it uses TLS, and this node has no --tls-cert"),
            count => received += count,
        }
        wire::check_greeting(&theirs[..received])?;
    }
    sent?;
    if is_short {
        let is_refused = matches!(end, End::Accepting(DescriptorHeadroom::FilesOnly)) || theirs[IS_NEWCOMER] != 0;
        ours[IS_REFUSED] = is_refused.into();
        send(stream, &ours).await?;
        if is_refused {
            note_refusal();
            return Err(Failure::Ended);
        }
    }
    if !accepted && theirs[IS_REFUSED] != 0 {
        return Err(Failure::Shortage(
            "it has run out of file descriptors; raise its limit of open files (ulimit -n)".into(),
        ));
    }
    let token = match (token, theirs[CHALLENGE].iter().any(|&byte| byte != 0)) {
        (None, false) => return Ok(()),
        (None, true) => return denied("it uses a token, and this node has none: give --token or PARAMESH_TOKEN"),
        (Some(_), false) => return denied("it has no token, and this node has one"),
        (Some(token), true) => token,
    };
    let greetings = if accepted { [theirs, ours] } else { [ours, theirs] };
    let proof = |by_acceptor: bool| {
        let (mut proof, mac) =
            ([0; ALIGNMENT], HMAC::mac([&[by_acceptor.into()], greetings.as_flattened()].concat(), token));
        proof[..mac.len()].copy_from_slice(&mac);
        proof
    };
    if !accepted {
        send(stream, &proof(false)).await?;
    }
    stream.read_exact(&mut theirs).await?;
    let right = bool::from(theirs.ct_eq(&proof(!accepted)));
    if accepted {
        send(stream, &if right { proof(true) } else { [0; ALIGNMENT] }).await?;
    }
    if right { Ok(()) } else { denied("its token is not this node's") }
}
