//! The error that ends a subcommand with status 125.

use std::path::Path;
use std::{fmt, io};

use crate::output::shown;

/// A message for the user. Any standard error converts into it with `?`.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    /// `message` must be safe to print: see [`shown`].
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// "cannot `verb` `path`", and the reason.
    pub fn io(verb: &str, path: &Path, cause: impl Into<io::Error>) -> Self {
        Self(format!("cannot {verb} {}: {}", shown(path), cause.into()))
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}
