//! Why a jail could not be made or kept.

use std::fmt::Display;
use std::io;

use bulkhead_plan::text::Printable;

/// A failure of the jail. No command runs after one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host does not let this user make namespaces. The text has the cause and the fix.
    #[error("cannot create the sandbox's namespaces: {0}")]
    Namespaces(String),
    /// The host cannot enforce something that was asked for. The text has the fix.
    #[error("{0}")]
    Unenforceable(String),
    /// A kernel call failed.
    #[error("cannot {}: {source}", Printable(.step))]
    Step {
        /// What was being done.
        step: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// Init failed, and said why.
    #[error("{}", Printable(.0))]
    Init(String),
    /// Init went away without a word.
    #[error("the sandbox's init was killed")]
    InitLost,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the step that a kernel error belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|source| Error::Step { step: step.to_string(), source: source.into() })
    }
}
