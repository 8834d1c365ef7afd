//! The futures that the API returns. They need no particular runtime, so each can also be blocked on.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use crate::Result;

/// A call that runs when it is awaited, or when [`Call::wait`] blocks on it.
///
/// If the call of a write is dropped before it ends, the write may or may not be applied. The job remains usable.
#[must_use = "a call does nothing until it is awaited, or `.wait()` is called"]
pub struct Call<'a, T>(BoxFuture<'a, Result<T>>);

impl<'a, T> Call<'a, T> {
    pub(crate) fn new(future: impl Future<Output = Result<T>> + Send + 'a) -> Self {
        Call(Box::pin(future))
    }

    /// Blocks this thread until the call ends.
    pub fn wait(self) -> Result<T> {
        block_on(self)
    }
}

/// Blocks this thread on `future`. It turns off tokio's cooperative scheduling, because a caller that blocks inside a
/// tokio task never yields, so the task's budget would run out and never be refilled.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    pollster::block_on(tokio::task::unconstrained(future))
}

impl<T> Future for Call<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.as_mut().poll(context)
    }
}

/// Work that is under way, whether or not anyone waits for it. Await it, or block on it, for its result.
#[must_use = "an error goes unnoticed unless this is awaited, or `.wait()` is called"]
pub struct Pending<T>(Call<'static, T>);

impl<T> Pending<T> {
    pub(crate) fn new(result: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Pending(Call::new(result))
    }

    /// Blocks this thread until the work ends.
    pub fn wait(self) -> Result<T> {
        self.0.wait()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context)
    }
}

impl<T> fmt::Debug for Call<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
