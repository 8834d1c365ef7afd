//! A server's memory limit, which its shards share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use paramesh_tables::Arena;

/// What a server's rows, indexes and held pushes take, and may take.
#[derive(Debug, Default)]
pub struct Memory {
    limit_bytes: Option<usize>,
    used_bytes: AtomicUsize,
}

impl Memory {
    pub fn new(limit_bytes: Option<u64>) -> Arc<Memory> {
        Arc::new(Memory { limit_bytes: limit_bytes.map(|bytes| bytes as usize), used_bytes: AtomicUsize::new(0) })
    }
}

/// One shard's part of it.
pub struct Share {
    memory: Arc<Memory>,
    pub held_bytes: usize,
    published_bytes: usize,
}

impl Share {
    pub fn new(memory: Arc<Memory>) -> Share {
        Share { memory, held_bytes: 0, published_bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.published_bytes
    }

    pub fn publish(&mut self, arena: &Arena) {
        let bytes = arena.used_bytes() + self.held_bytes;
        if bytes != self.published_bytes {
            self.memory.used_bytes.fetch_add(bytes.wrapping_sub(self.published_bytes), Ordering::Relaxed);
            self.published_bytes = bytes;
        }
    }

    pub fn is_full(&self, arena: &Arena) -> bool {
        arena.used_bytes() >= Arena::LIMIT_BYTES
            || self.memory.limit_bytes.is_some_and(|limit| self.memory.used_bytes.load(Ordering::Relaxed) >= limit)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.memory.used_bytes.fetch_sub(self.published_bytes, Ordering::Relaxed);
    }
}
