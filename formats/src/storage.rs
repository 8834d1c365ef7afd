//! The interface to a place where files are stored. The runtime implements it for directories and buckets, and the
//! simulator in memory.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use paramesh_messages::Result;

pub type Check = Box<dyn FnOnce(&[u8]) -> Result<()> + Send>;

/// A place for checkpoints. Paths are relative to its URL, and every error names the file.
pub trait Storage {
    /// The directories at the top. There are none if the place itself does not exist.
    fn directories(&self) -> LocalBoxFuture<'static, Result<Vec<String>>>;
    /// `None` if there is no such file.
    fn stat(&self, path: &str) -> LocalBoxFuture<'static, Result<Option<FileStat>>>;

    fn size(&self, path: &str) -> LocalBoxFuture<'static, Result<Option<u64>>> {
        let stat = self.stat(path);
        Box::pin(async { Ok(stat.await?.map(|stat| stat.bytes)) })
    }

    /// The URL that this one stands for, if it is a link.
    fn link_target(&self) -> LocalBoxFuture<'static, Result<Option<String>>> {
        Box::pin(std::future::ready(Ok(None)))
    }
    fn read(&self, path: &str, range: Range<u64>) -> LocalBoxFuture<'static, Result<Bytes>>;

    /// The same, unless `check` refuses the bytes. Where there are other threads, one of them starts on both at once.
    fn read_checked(&self, path: &str, range: Range<u64>, check: Check) -> LocalBoxFuture<'static, Result<Bytes>> {
        let read = self.read(path, range);
        Box::pin(async { read.await.and_then(|bytes| check(&bytes).map(|()| bytes)) })
    }

    fn create(&self, path: &str) -> Box<dyn FileWriter>;
    /// Succeeds if there is no such file.
    fn remove_file(&self, path: &str) -> LocalBoxFuture<'static, Result<()>>;
    fn remove_directory(&self, directory: &str) -> LocalBoxFuture<'static, Result<()>>;
}

pub struct FileStat {
    pub bytes: u64,
    /// It changes whenever the file is written to or replaced.
    pub version: String,
}

/// A file that becomes visible, whole and durable, when it is finished, and never if it is dropped.
pub trait FileWriter {
    fn write(&mut self, bytes: Bytes) -> LocalBoxFuture<'_, Result<()>>;
    fn finish(self: Box<Self>) -> LocalBoxFuture<'static, Result<()>>;
}
