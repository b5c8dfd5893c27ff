//! Why a sandbox could not be made or kept.

use std::io;
use std::path::Path;

use bulkhead_plan::text::Printable;

/// A failure of Bulkhead's own. Its text is safe to print, and names the fix where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The plan asks for something that is unsafe, or that this host cannot enforce.
    #[error("{0}")]
    Refused(String),
    /// A call to the host failed.
    #[error("cannot {step}: {source}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        step: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The jail failed.
    #[error(transparent)]
    Jail(#[from] bulkhead_jail::Error),
    /// An image could not be had.
    #[error(transparent)]
    Image(#[from] bulkhead_image::Error),
    /// Stored files could not be read or changed.
    #[error(transparent)]
    Store(#[from] bulkhead_store::Error),
    /// The gateway failed.
    #[error(transparent)]
    Gateway(#[from] bulkhead_gateway::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the step that a kernel error belongs to.
pub(crate) trait Step<T>: Sized {
    fn step(self, step: &str) -> Result<T> {
        self.step_with(|| step.into())
    }

    fn step_on(self, verb: &str, path: &Path) -> Result<T> {
        self.step_with(|| format!("{verb} {}", shown(path)))
    }

    fn step_with(self, step: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step_with(self, step: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error::Io { step: step(), source: source.into() })
    }
}

/// A path, made safe for a terminal.
pub(crate) fn shown(path: impl AsRef<Path>) -> String {
    Printable(&path.as_ref().to_string_lossy()).to_string()
}
