//! Waiting without the GIL, in a way that Ctrl-C ends.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use numpy::PyArray1;
use paramesh::{Error, Result};
use pyo3::prelude::*;
use tokio::sync::{Mutex, oneshot};

use crate::{ProcessLocal, Seconds, raise};

/// How often a waiting thread lets Python run its signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn poll_until<T>(mut future: Pin<&mut impl Future<Output = T>>, deadline: Instant) -> Option<T> {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        std::thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
    }
}

/// Runs `future` to its end. If a signal handler raises, the future is dropped.
pub fn wait<T: Send>(py: Python<'_>, future: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    wait_at_most(py, None, "", future)
}

/// Like [`wait`], but also drops the future after `timeout`. `what` names what it waited for.
pub fn wait_at_most<T: Send>(
    py: Python<'_>,
    timeout: Option<Seconds>,
    what: &str,
    future: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    let (mut future, start) = (pin!(future), Instant::now());
    let limit = timeout.map_or(Duration::MAX, |timeout| timeout.0);
    loop {
        let slice = limit.saturating_sub(start.elapsed()).min(SIGNAL_INTERVAL);
        if let Some(result) = py.detach(|| poll_until(future.as_mut(), Instant::now() + slice)) {
            return result.map_err(raise);
        }
        py.check_signals()?;
        if start.elapsed() >= limit {
            return Err(raise(Error::Timeout(format!("waited {limit:?} for {what}"))));
        }
    }
}

/// Runs `work`, which blocks, on a thread of its own. After Ctrl-C it goes on, and its result is dropped.
pub fn wait_for_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (reply, result) = oneshot::channel();
    std::thread::Builder::new().name("paramesh-read".into()).spawn(|| drop(reply.send(work())))?;
    wait(py, async { result.await.map_err(|_| Error::Failed("the thread that did the work has died".into()))? })
}

/// The flat results of a pull, one for each table. A push has none.
type Pulled = Vec<Vec<f32>>;
pub type Arrays = Vec<Py<PyArray1<f32>>>;

/// numpy takes the memory over, with no copy.
pub fn into_arrays(py: Python<'_>, pulled: Pulled) -> Arrays {
    pulled.into_iter().map(|values| PyArray1::from_vec(py, values).unbind()).collect()
}

/// A pull or a push that is under way. Any thread may wait for it, any number of times.
#[pyclass(frozen, module = "paramesh._native", name = "Pending")]
pub struct PyPending(ProcessLocal<Mutex<Progress>>);

enum Progress {
    Running(Pin<Box<dyn Future<Output = Result<Pulled>> + Send>>),
    Answered(Result<Pulled>),
    Converted(Arrays),
}

impl PyPending {
    pub fn new(future: impl Future<Output = Result<Pulled>> + Send + 'static) -> PyPending {
        PyPending(ProcessLocal::new(Mutex::new(Progress::Running(Box::pin(future)))))
    }
}

#[pymethods]
impl PyPending {
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Arrays> {
        let progress = self.0.get()?;
        let mut progress = wait_at_most(py, timeout, "the servers to answer; the call is still under way", async {
            let mut progress = progress.lock().await;
            if let Progress::Running(future) = &mut *progress {
                *progress = Progress::Answered(future.await);
            }
            Ok(progress)
        })?;
        if let Progress::Answered(Ok(pulled)) = &mut *progress {
            *progress = Progress::Converted(into_arrays(py, std::mem::take(pulled)));
        }
        match &*progress {
            Progress::Converted(arrays) => Ok(arrays.iter().map(|array| array.clone_ref(py)).collect()),
            Progress::Answered(Err(error)) => Err(raise(error.clone())),
            _ => unreachable!("it was awaited and converted above"),
        }
    }
}
