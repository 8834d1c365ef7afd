//! Raw arrays: pooled buffers to build them in, and shared slices to pass them on without copying.

use std::cell::LazyCell;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, mem};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Shared bytes that start on an 8-byte boundary. Serializing one writes only its length: the frame carries the bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Blob {
    len: u32,
    #[serde(skip)]
    bytes: Bytes,
}

impl Blob {
    pub fn copy_of<T: bytemuck::NoUninit>(items: &[T]) -> Blob {
        let bytes = bytemuck::cast_slice(items);
        let mut buffer = Buffer::new(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer.freeze()
    }

    /// Copies `bytes` only if they are not aligned.
    pub fn from_bytes(bytes: Bytes) -> Blob {
        if bytes.as_ptr().addr().is_multiple_of(8) {
            Blob { len: bytes.len() as u32, bytes }
        } else {
            Blob::copy_of(&bytes)
        }
    }

    /// `range` must start at a multiple of 8.
    pub fn slice(&self, range: Range<usize>) -> Blob {
        debug_assert!(range.start.is_multiple_of(8));
        Blob { len: range.len() as u32, bytes: self.bytes.slice(range) }
    }

    /// The whole items in the blob. `T` may need no more than 8-byte alignment.
    pub fn items<T: bytemuck::AnyBitPattern>(&self) -> &[T] {
        match self.bytes.len() - self.bytes.len() % size_of::<T>() {
            0 => &[],
            whole => bytemuck::cast_slice(&self.bytes[..whole]),
        }
    }

    /// The length that the header gave, whether or not the bytes have been attached.
    pub(crate) fn stated_len(&self) -> usize {
        self.len as usize
    }

    pub(crate) fn wire_len(&self) -> usize {
        self.stated_len().next_multiple_of(8)
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len)
    }
}

/// For `#[serde(with = "inline")]`: serializes a blob's bytes too, where there is no frame to carry them.
pub mod inline {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Blob;

    pub fn serialize<S: Serializer>(blob: &Blob, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(blob)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Blob, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Blob::copy_of)
    }
}

const LINE_BYTES: usize = 64;
/// Smaller buffers are cheap to allocate, and larger ones are rare.
const POOLED_BYTES: Range<usize> = 16 << 10..(8 << 20) + 1;
/// What one thread keeps for reuse. Past it, a returned buffer is freed.
const POOL_LIMIT_BYTES: usize = 32 << 20;

#[derive(Default)]
struct Pool {
    by_power: [Vec<Vec<u64>>; 24],
    bytes: usize,
}

thread_local! {
    // Only a buffer that comes back from another thread can meet this lock held.
    static POOL: LazyCell<Arc<Mutex<Pool>>> = LazyCell::new(Arc::default);
}

/// Writable bytes on a cache-line boundary. Their contents are arbitrary until written.
/// Reuse matters because a fresh megabyte costs its page faults.
pub struct Buffer {
    words: Vec<u64>,
    range: Range<usize>,
    home: Option<(Arc<Mutex<Pool>>, usize)>,
}

impl Buffer {
    pub fn new(len: usize) -> Buffer {
        Buffer::try_new(len).unwrap_or_else(|| std::alloc::handle_alloc_error(std::alloc::Layout::new::<u64>()))
    }

    /// For a length that a peer has chosen. It is `None` if the system does not have that much memory.
    pub fn try_new(len: usize) -> Option<Buffer> {
        // Zeroed allocations are mapped lazily, so a length that a peer merely claims costs no memory.
        let allocate =
            |bytes: usize| bytemuck::allocation::try_zeroed_vec::<u64>((bytes + LINE_BYTES).div_ceil(8)).ok();
        let (words, home) = if POOLED_BYTES.contains(&len) {
            let power = len.next_power_of_two().ilog2() as usize;
            let home = POOL.with(|pool| Arc::clone(pool));
            let mut pool = home.lock().unwrap_or_else(PoisonError::into_inner);
            let reused = pool.by_power[power].pop().inspect(|_| pool.bytes -= 1 << power);
            drop(pool);
            (reused.or_else(|| allocate(1 << power))?, Some((home, power)))
        } else {
            (allocate(len)?, None)
        };
        let start = words.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        Some(Buffer { words, range: start..start + len, home })
    }

    pub fn truncate(&mut self, len: usize) {
        self.range.end = self.range.end.min(self.range.start + len);
    }

    pub fn freeze(self) -> Blob {
        Blob {
            len: u32::try_from(self.len()).expect("blobs are bounded by the frame limit"),
            bytes: Bytes::from_owner(self),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[self.range.clone()]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[self.range.clone()]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some((home, power)) = &self.home else { return };
        let mut pool = home.lock().unwrap_or_else(PoisonError::into_inner);
        if pool.bytes + (1 << power) <= POOL_LIMIT_BYTES {
            pool.bytes += 1 << power;
            pool.by_power[*power].push(mem::take(&mut self.words));
        }
    }
}
