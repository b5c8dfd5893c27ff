//! Why code could not be run.

use std::io;
use std::path::Path;

use bulkhead_plan::Tool;
use bulkhead_plan::text::Printable;

/// A failure of Bulkhead's own, and not of the code. Its text is safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request cannot be met. The text names the fix where there is one.
    #[error("{0}")]
    Refused(String),
    /// A call to the host failed.
    #[error("cannot {0}: {1}")]
    Io(String, io::Error),
    /// The sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] bulkhead_runtime::Error),
    /// The engine refused.
    #[error(transparent)]
    Engine(#[from] bulkhead_wasm::Error),
    /// The tool of this name needs an entry that the sandbox's access list lacks.
    #[error("the tool {0} is not granted; the policy needs `--tool {grant}`", grant = .1.name())]
    NotGranted(&'static str, Tool),
    /// No tool has this name.
    #[error("there is no tool `{0}`")]
    NoSuchTool(String),
    /// The caller has cancelled the call.
    #[error("the call was cancelled")]
    Cancelled,
}

impl From<bulkhead_browser::Error> for Error {
    fn from(error: bulkhead_browser::Error) -> Self {
        match error {
            bulkhead_browser::Error::Sandbox(error) => Self::Sandbox(error),
            other => Self::Refused(other.to_string()),
        }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn refused<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Refused(why.into()))
}

/// Names the step that a kernel error belongs to.
pub(crate) trait Step<T>: Sized {
    fn step(self, step: &str) -> Result<T>;

    fn step_on(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.step(&format!("{verb} {}", shown(&path.as_ref().to_string_lossy())))
    }
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &str) -> Result<T> {
        self.map_err(|cause| Error::Io(step.into(), cause.into()))
    }
}

/// Text from a sandbox or a file, made safe for a terminal.
pub(crate) fn shown(text: &str) -> String {
    Printable(text).to_string()
}
