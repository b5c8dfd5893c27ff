//! Stored secrets, and the handles that stand for them in a sandbox.
//!
//! A [`Vault`] keeps values encrypted on disk. A [`Lease`] ties one secret to one sandbox: it has
//! the handle that the sandbox holds, finds the current value, and keeps the budget.
//! A [`Jar`] does the same for a login, which is a site's cookies.

mod handle;
mod lease;
mod login;
mod source;
mod store;
mod value;

use std::io;
use std::path::PathBuf;

use bulkhead_plan::text::Printable;

pub use lease::{Lease, Lender};
pub use login::{Cookie, Import, Jar, SameSite};
pub use store::{Entry, KEY_VARIABLE, Vault};
pub use value::Value;

/// What went wrong. No message holds any part of a value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Not a secret's name. The text is left out, since it may be a value in the wrong place.
    #[error("a secret's name is up to 128 letters, digits and `_`, and starts with no digit")]
    Name,
    /// Not a usable value.
    #[error("the value {0}")]
    Value(&'static str),
    /// A file could not be used.
    #[error("cannot {verb} {}: {cause}", Printable(&path.to_string_lossy()))]
    #[non_exhaustive]
    File {
        /// What was tried.
        verb: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said, or what is wrong with the contents.
        cause: io::Error,
    },
    /// The variable for the vault's key holds something else.
    #[error("{KEY_VARIABLE} must be 64 hexadecimal digits; `openssl rand -hex 32` makes them")]
    Key,
    /// A secret of the plan has no value.
    #[error("the secret {name} has no value: {}", Printable(problem))]
    #[non_exhaustive]
    Source {
        /// The secret.
        name: String,
        /// Why, and what to do.
        problem: String,
    },
    /// A login is missing, or its cookies cannot be used.
    #[error("{}", Printable(.0))]
    Cookies(String),
    /// The kernel gave no random bytes.
    #[error("the kernel gave no random bytes")]
    Random,
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    bytes.map(ring::rand::Random::expose).map_err(|_| Error::Random)
}
