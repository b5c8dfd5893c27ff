//! Why an image could not be had.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use bulkhead_plan::text::Printable;

/// A failure. Its text is safe to print, and names the fix where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request, the image or the registry's answer cannot be accepted.
    #[error("{}", Printable(.0))]
    Refused(String),
    /// There is no room for the image.
    #[error(
        "the disk is full (no space left to {}), and the stored images are unharmed; make room \
         with `bulkhead image rm` or `image prune`, or move BULKHEAD_HOME",
        Printable(.0)
    )]
    Full(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says what the failure was a part of.
    pub(crate) fn within(self, whole: impl Display) -> Self {
        match self {
            Self::Refused(why) => Self::Refused(format!("{whole}: {why}")),
            full => full,
        }
    }
}

/// An [`Error::Refused`], from a format string.
macro_rules! refused {
    ($($words:tt)*) => { $crate::error::Error::Refused(format!($($words)*)) };
}
pub(crate) use refused;

/// Names the step that an I/O error belongs to.
pub(crate) trait Step<T>: Sized {
    fn step(self, step: impl Display) -> Result<T>;

    fn step_on(self, verb: &str, path: &Path) -> Result<T> {
        self.step(format_args!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::Full(step.to_string()),
            _ => refused!("cannot {step}: {cause}"),
        })
    }
}

/// The start of a text that came from elsewhere, for a message.
pub(crate) fn excerpt(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    String::from_utf8_lossy(&text[..text.len().min(200)]).into_owned()
}
