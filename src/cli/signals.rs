//! What tells a long-running command to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Terminate,
    Interrupt,
    /// The `run` or `bench` that started this process is gone.
    Orphaned,
}

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    orphaned: Option<oneshot::Receiver<()>>,
}

impl Signals {
    /// Starts listening for SIGTERM and SIGINT. If `supervised`, it also watches stdin, which is a pipe that closes
    /// when the parent process dies for any reason.
    pub fn listen(supervised: bool) -> std::io::Result<Signals> {
        let mut orphaned = None;
        if supervised {
            let (closed, receiver) = oneshot::channel();
            std::thread::Builder::new()
                .spawn(move || drop((std::io::copy(&mut std::io::stdin(), &mut std::io::sink()), closed)))?;
            orphaned = Some(receiver);
        }
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            orphaned,
        })
    }

    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::Terminate,
            _ = self.interrupt.recv() => Stop::Interrupt,
            Some(_) = futures_util::future::OptionFuture::from(self.orphaned.as_mut()) => Stop::Orphaned,
        }
    }
}

pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}
