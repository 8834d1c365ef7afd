//! The module `paramesh._native`. Each call converts its arguments, frees the GIL and calls the Rust API. Defaults,
//! shapes and documentation are in the Python package around it, which is all that users see.

mod checkpoint;
mod cluster;
mod job;
mod table;
mod wait;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pymodule]
mod _native {
    use numpy::{PyArray1, PyArrayMethods};
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::checkpoint::{export, load};
    #[pymodule_export]
    use super::cluster::{Admin, Cluster};
    #[pymodule_export]
    use super::job::{Job, Leases};
    #[pymodule_export]
    use super::run_command;
    #[pymodule_export]
    use super::table::{Items, Store};
    #[pymodule_export]
    use super::wait::PyPending;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The numpy crate runs Python code at its first use, and panics if that raises, as it does on Ctrl-C. So no call may
    /// be the first.
    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.py().import("numpy")?;
        PyArray1::from_vec(module.py(), vec![0u64]).try_readonly()?;
        Ok(())
    }
}

#[pyfunction]
fn run_command(py: Python<'_>, args: Vec<OsString>, program: Vec<OsString>) -> u8 {
    let code = py.detach(|| paramesh::cli::main(args, program));
    // Only a Rust program flushes this when it exits.
    let _ = std::io::stdout().flush();
    code
}

mod errors {
    pyo3::import_exception!(paramesh._errors, Error);
    pyo3::import_exception!(paramesh._errors, Refused);
    pyo3::import_exception!(paramesh._errors, PartialPush);
    pyo3::import_exception!(paramesh._errors, OutcomeUnknown);
    pyo3::import_exception!(paramesh._errors, DataLost);
    pyo3::import_exception!(paramesh._errors, Timeout);
    pyo3::import_exception!(paramesh._errors, Evicted);
}

fn raise(error: paramesh::Error) -> PyErr {
    let text = error.to_string();
    match error {
        paramesh::Error::Invalid(_) => PyValueError::new_err(text),
        paramesh::Error::Refused(_) => errors::Refused::new_err(text),
        paramesh::Error::PartialPush(_) => errors::PartialPush::new_err(text),
        paramesh::Error::OutcomeUnknown(_) => errors::OutcomeUnknown::new_err(text),
        paramesh::Error::DataLost(_) => errors::DataLost::new_err(text),
        paramesh::Error::Timeout(_) => errors::Timeout::new_err(text),
        paramesh::Error::Evicted(_) => errors::Evicted::new_err(text),
        _ => errors::Error::new_err(text),
    }
}

/// The environment's settings, with `token` in place of its token.
fn security(token: Option<String>) -> PyResult<paramesh::Security> {
    let mut security = paramesh::Security::from_env().map_err(raise)?;
    apply!(security: token = token);
    Ok(security)
}

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("settings and statuses have only text for keys")
}

/// A duration that Python gave as a number.
#[derive(Clone, Copy)]
struct Seconds(Duration);

impl Seconds {
    /// Long enough to stand for `math.inf`, and short enough to add to an instant.
    const MAX: f64 = 365.0 * 24.0 * 3600.0;
}

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Seconds> {
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => Ok(Seconds(Duration::from_secs_f64(seconds.min(Seconds::MAX)))),
            seconds => Err(PyValueError::new_err(format!("a duration must be 0 seconds or more, but is {seconds}"))),
        }
    }
}

/// A value that only the process that made it may touch. In a forked child its threads are gone, and its locks may be
/// held for ever, so there it is neither used nor dropped.
struct Unforked<T> {
    value: Option<T>,
    pid: u32,
}

impl<T> Unforked<T> {
    fn new(value: T) -> Self {
        Unforked { value: Some(value), pid: std::process::id() }
    }

    fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.pid == std::process::id()).ok_or_else(|| {
            errors::Error::new_err(
                "this handle was made before a fork, as in a DataLoader worker; use it in the parent process, or \
                 connect again in the child",
            )
        })
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Calls the builder's setter of each name whose option is `Some`.
macro_rules! apply {
    ($builder:ident: $($setter:ident = $option:expr),* $(,)?) => {
        $(if let Some(value) = $option {
            $builder = $builder.$setter(value);
        })*
    };
}
use apply;
