//! The vocabulary of Paramesh: ids, typed messages and wire frames. It does no I/O and reads no clock.
//!
//! This crate is private to Paramesh and changes without notice. Depend on `paramesh` instead.

#[cfg(target_endian = "big")]
compile_error!("Paramesh sends and stores arrays as they are in memory, which must be little-endian");

mod blob;
mod control;
mod data;
mod error;
mod ids;
mod optimizer;
mod room;
mod section;
mod status;
mod table;
mod view;
mod view_change;
pub mod wire;

use std::sync::Arc;

pub use blob::{Blob, Buffer, inline};
pub use control::*;
pub use data::*;
pub use error::{Error, Result, list};
pub use ids::*;
pub use optimizer::*;
pub use room::{MemoryBound, Room};
pub use section::{Argument, Section, SectionWriter, Sections, sections};
use serde::{Deserialize, Serialize};
pub use status::*;
pub use table::*;
pub use view::*;
pub use view_change::ViewChange;

/// Everything that crosses a link.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    ToScheduler(Box<Upcall>),
    ToNode(Box<Notice>),
    /// `epoch` is the sender's. A shard that is behind it holds the request until it has caught up.
    ToShard {
        to: ShardId,
        epoch: Epoch,
        request: Request,
    },
    FromShard(Reply),
    /// A view was saved before anyone saw it, so anyone may pass it on.
    View(Arc<View>),
    WantView,
    /// From the scheduler, on a link that has carried the view before it.
    ViewChange(Arc<ViewChange>),
}

impl Message {
    /// Visits the raw arrays, which travel after the header in this order.
    pub fn for_each_blob(&mut self, visit: &mut impl FnMut(&mut Blob)) {
        match self {
            Message::ToShard { request, .. } => request.for_each_blob(visit),
            Message::FromShard(Reply::Read(results)) => {
                results.iter_mut().filter_map(|(_, result)| result.as_mut().ok()).for_each(visit);
            }
            _ => {}
        }
    }

    pub fn payload_bytes(&mut self) -> usize {
        let mut bytes = 0;
        self.for_each_blob(&mut |blob| bytes += blob.wire_len());
        bytes
    }
}

impl From<Upcall> for Message {
    fn from(upcall: Upcall) -> Self {
        Message::ToScheduler(Box::new(upcall))
    }
}

impl From<Notice> for Message {
    fn from(notice: Notice) -> Self {
        Message::ToNode(Box::new(notice))
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        Message::FromShard(reply)
    }
}
