//! The rules of a worker: how a call's keys are grouped by partition, and cut into frames.

mod frames;
mod plan;
mod plan_cache;

pub use frames::into_frames;
pub use plan::{Plan, PrefetchBase, Segment};
pub use plan_cache::PlanCache;
