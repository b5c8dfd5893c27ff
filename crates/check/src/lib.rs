//! Audits and hardens other people's container configurations.
//!
//! A reader in `formats` turns a file into *workloads*: each container's effective settings,
//! with the place of every value. The `rules` judge workloads and know nothing of syntax.
//! [`probe`] makes a workload of the running process, and [`harden`] edits the places.

mod error;
pub mod export;
mod files;
mod formats;
mod harden;
mod host;
mod input;
mod limits;
mod paths;
mod probe;
mod report;
mod rules;
mod seccomp;
mod secret;
mod source;
mod text;
mod tree;
mod units;
mod variables;
mod waiver;
mod workload;

pub use error::Error;
pub use harden::{Choices, Hardening, harden};
pub use host::{SYSTEM_PATH, check_host};
pub use input::{Request, check};
pub use probe::probe;
pub use report::{Finding, Report, Status};
pub use waiver::Waiver;
