//! Runs commands in Bulkhead sandboxes.
//!
//! ```no_run
//! use bulkhead_plan::{Plan, Profile};
//! use bulkhead_runtime::{Command, Sandbox};
//!
//! fn main() -> Result<(), bulkhead_runtime::Error> {
//!     bulkhead_runtime::launch_if_asked();
//!     let mut sandbox = Sandbox::start(&Plan::new(Profile::Agent))?;
//!     let exit = sandbox.run(Command::new(["python3", "-c", "print(6 * 7)"]))?;
//!     println!("{} after {} ms", exit.code, sandbox.finish()?.usage.wall_ms);
//!     Ok(())
//! }
//! ```

pub mod apparmor;
mod ask;
mod attach;
mod audit;
mod command;
pub mod doctor;
mod error;
mod files;
#[doc(hidden)]
pub mod fuzzing;
mod git;
mod gpu;
mod home;
pub mod image;
mod init;
pub mod kept;
mod layers;
pub mod nest;
mod network;
mod outcome;
pub mod own;
mod paths;
pub mod rules;
mod sandbox;
mod secret_sources;
mod ssh_agent;
mod steward;
mod stored;
pub mod tier;
mod watch;

pub use bulkhead_jail::{Launcher, vacate_container_cgroup};
pub use bulkhead_store as store;
pub use command::{Command, Stdio};
pub use error::Error;
pub use files::SYSTEM_BUNDLES;
pub use home::Home;
pub use paths::avoids;
pub use sandbox::{Killer, Options, Sandbox};

/// Call this first in `main`. In a copy of the program that was started to launch a sandbox, to
/// keep one or to serve a guest, it does that and never returns.
pub fn launch_if_asked() {
    bulkhead_jail::launch_if_asked();
    bulkhead_tiers::serve_if_asked();
    kept::keep_if_asked();
}
