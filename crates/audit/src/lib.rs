//! The audit log: one file of JSON lines for each sandbox, chained by hashes under a signed head.
//!
//! A [`Store`] is a folder of logs and the key that seals them. `format.rs` has the format.

mod describe;
mod flood;
mod format;
mod key;
mod limits;
mod log;
mod read;
mod store;
mod verify;

pub use describe::describe;
pub use key::PublicKey;
pub use limits::Limits;
pub use log::Log;
pub use read::Reader;
pub use store::{Entry, Store};
pub use verify::{Damage, Verdict, Verifier};
