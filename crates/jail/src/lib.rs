//! Bulkhead's native jail and its init.
//!
//! Three kinds of process take part. The *supervisor* stays outside and holds a [`Jail`]. *Init*
//! is pid 1 inside: it builds the jail, confines itself, then starts *commands* on request. To
//! follow a start, read `jail.rs` and then `init/mod.rs`.

pub mod apparmor;
mod broker;
mod caller;
mod cgroup;
mod channel;
mod error;
mod grant;
mod identity;
mod init;
mod jail;
mod launcher;
pub mod layout;
mod message;
pub mod monitor;
pub mod net;
pub mod processes;
pub mod seccomp;
mod userns;

pub use cgroup::{Counters, Enforcement, Remains, join_as_supervisor, vacate_container_cgroup};
pub use channel::Channel;
pub use error::Error;
pub use identity::{GID, UID};
pub use jail::{Jail, Shell, SocketSource};
pub use launcher::{Launcher, launch_if_asked};
pub use message::{Control, Ending, Job, Notice, Stream, Totals};
