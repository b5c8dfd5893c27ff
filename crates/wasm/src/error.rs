//! Why WebAssembly could not be compiled or started.

use bulkhead_plan::text::Printable;

/// The engine quotes its input, and a line of a text module may be of any length.
const MAX_DETAIL: usize = 600;

/// A failure before any guest code has run. Its text is safe to print.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// Puts what was being done before the engine's own words.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Into<wasmtime::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error(format!("{what}: {}", one_line(&cause.into()))))
    }
}

/// An error and its causes, made safe for a terminal.
pub(crate) fn one_line(error: &wasmtime::Error) -> String {
    let text: String = format!("{error:#}").chars().take(MAX_DETAIL).collect();
    Printable(&text.split_whitespace().collect::<Vec<_>>().join(" ")).to_string()
}
