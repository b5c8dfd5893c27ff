//! Why stored files could not be read or changed.

use std::io;
use std::path::Path;

use bulkhead_plan::text::Printable;

/// A failure of the store. Its text is safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// What was asked for cannot be done. The text has the fix.
    #[error("{0}")]
    Refused(String),
    /// A call to the host failed.
    #[error("cannot {}: {}{}", Printable(.step), Printable(&.source.to_string()), advice(.source))]
    #[non_exhaustive]
    Io {
        /// What was being done.
        step: String,
        /// The kernel's answer.
        source: io::Error,
    },
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; nothing stored was lost, so make room and try again"
        }
        _ => "",
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the step that a kernel error belongs to.
pub(crate) trait Step<T>: Sized {
    fn step(self, step: &str) -> Result<T> {
        self.step_on(step, Path::new(""))
    }

    fn step_on(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step_on(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|source| {
            let step = format!("{verb} {}", path.display()).trim_end().into();
            Error::Io { step, source: source.into() }
        })
    }
}

/// Refuses what cannot name a sandbox, a snapshot or a volume, and so a file in the store.
pub(crate) fn checked(name: &str) -> Result<&str> {
    let refuse = |rule| Error::Refused(format!("`{}` {rule}", Printable(name)));
    bulkhead_plan::check_name(name).map(|()| name).map_err(refuse)
}
