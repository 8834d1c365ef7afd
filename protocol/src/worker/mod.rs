//! The rules of a worker: how its calls are planned.

mod plan;

pub use plan::{Plan, PrefetchBase, Segment};
