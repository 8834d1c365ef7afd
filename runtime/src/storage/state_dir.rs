//! The scheduler's state in a directory, which one scheduler at a time may hold.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use paramesh_actors::StateStore;
use paramesh_protocol::control::State;

use crate::resources::is_shortage;
use crate::{Error, Result, TaskExecutor};

pub struct StateDir {
    directory: PathBuf,
    /// The directory's lock file. Each write in progress shares it, so the lock is held until the write ends. The
    /// system releases the lock when the process dies.
    lock: Arc<File>,
    /// It has a single thread, so that saves and loads run in order.
    executor: TaskExecutor,
}

fn failed(directory: &Path, error: io::Error) -> Error {
    let kind = if is_shortage(&error) { Error::Refused } else { Error::Failed };
    kind(format!("cannot use the state directory {}: {error}", directory.display()))
}

impl StateDir {
    pub fn open(directory: &Path) -> Result<StateDir> {
        let lock = super::create_durably(directory).and_then(|()| File::create(directory.join("lock")));
        let lock = lock.map_err(|error| failed(directory, error))?;
        match lock.try_lock() {
            Ok(()) => {
                Ok(StateDir { directory: directory.into(), lock: Arc::new(lock), executor: TaskExecutor::new(1) })
            }
            Err(TryLockError::WouldBlock) => {
                Err(Error::Refused(format!("another scheduler is using the state directory {}", directory.display())))
            }
            Err(TryLockError::Error(error)) => Err(failed(directory, error)),
        }
    }

    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> LocalBoxFuture<'static, Result<T>> {
        let (directory, lock) = (self.directory.clone(), self.lock.clone());
        let submitted = self.executor.submit(move || {
            let _held = lock;
            work(&directory).map_err(|error| failed(&directory, error))
        });
        Box::pin(async { submitted.await?.await? })
    }
}

impl StateStore for StateDir {
    fn load(&self) -> LocalBoxFuture<'static, Result<Option<Bytes>>> {
        self.run(|directory| match fs::read(directory.join("state.json")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|bytes| Some(bytes.into())),
        })
    }

    fn save(&self, state: Arc<State>) -> LocalBoxFuture<'static, Result<()>> {
        let state = state.encode();
        self.run(move |directory| {
            let draft = directory.join("state.json.new");
            let mut file = File::create(&draft)?;
            file.write_all(&state)?;
            file.sync_all()?;
            fs::rename(draft, directory.join("state.json"))?;
            File::open(directory)?.sync_all()
        })
    }
}
