//! Input that could not be read.

use std::fmt;

use bulkhead_plan::text::Printable;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A file, the line at fault and the cause. It is safe to print, and never quotes the line, which
/// may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Error {
    pub(crate) file: String,
    pub(crate) line: Option<u32>,
    pub(crate) message: String,
}

impl Error {
    pub(crate) fn in_file(file: &str, message: impl Into<String>) -> Self {
        Self { file: file.into(), line: None, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(out, "{}{line}: {}", Printable(&self.file), Printable(&self.message))
    }
}

impl std::error::Error for Error {}
