//! What the gVisor and microVM tiers need of a jail.
//!
//! With a [`Monitor`] in its layout, init moves to a root that holds the monitor's own files, with
//! the sandbox's beneath [`VIEW`]. It starts [`BRIDGE`], and hands that every job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use crate::init::serve_in_guest;
pub use crate::message::Request;

/// Where a layout puts the monitor's root. It has the folders that [`FOLDERS`] names.
pub const ROOT: &str = "/dev/.monitor";
/// The mount points that init needs there.
pub const FOLDERS: [&str; 4] = [VIEW, "/dev", "/proc", OLD_ROOT];
/// The sandbox's files, without `/proc` and `/dev`, in the monitor's root.
pub const VIEW: &str = "/guest";
/// The program that starts the monitor. Its standard input is a [`Channel`](crate::Channel) to init, on which it
/// gets the brief and then [`Request`]s, and sends [`Notice`](crate::Notice)s.
pub const BRIDGE: &str = "/bulkhead-bridge";
/// How long a guest may take a name or a file's attributes for unchanged.
pub const CACHE_TIME: Duration = Duration::from_millis(25);
pub(crate) const OLD_ROOT: &str = "/old";

/// A program that gives the sandbox a kernel of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Monitor {
    /// Whether it builds a sandbox of its own, as `runsc` does. It may then make namespaces and
    /// mounts, and trace. Landlock forbids mounts, so there is none.
    pub nests: bool,
    /// The bridge's first message.
    pub brief: Vec<u8>,
}

impl Monitor {
    /// One that `brief` describes to the bridge.
    pub fn new(nests: bool, brief: Vec<u8>) -> Self {
        Self { nests, brief }
    }
}

/// What chooses the filter in a guest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Confinement {
    pub(crate) tracing: bool,
    pub(crate) root_caller: bool,
}

impl Confinement {
    /// As for a native command.
    pub fn new(tracing: bool, root_caller: bool) -> Self {
        Self { tracing, root_caller }
    }
}
