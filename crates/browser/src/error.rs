//! Why a browser could not do something.

use std::io;

use bulkhead_plan::text::Printable;

/// How much of a browser's or a page's own words a message quotes.
const QUOTED_CHARS: usize = 500;

/// A failure. Its text is safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request cannot be met. The text names the fix where there is one.
    #[error("{0}")]
    Refused(String),
    /// A page could not be loaded or acted on. The browser goes on.
    #[error("{0}")]
    Page(String),
    /// The browser has ended or does not answer.
    #[error("{0}")]
    Lost(String),
    /// A call to the host failed.
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
    /// The sandbox failed.
    #[error(transparent)]
    Sandbox(#[from] bulkhead_runtime::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the step that a kernel error belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io(step, cause.into()))
    }
}

/// Text from a browser or a page, made short and safe for a terminal.
pub(crate) fn shown(text: impl AsRef<std::ffi::OsStr>) -> String {
    let start: String = text.as_ref().to_string_lossy().chars().take(QUOTED_CHARS).collect();
    Printable(&start).to_string()
}
