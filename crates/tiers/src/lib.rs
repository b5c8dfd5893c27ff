//! The tiers that give a sandbox a kernel of its own: gVisor, and a microVM.
//!
//! The native jail is built as always, and holds the sandbox's files, network and limits. In it run
//! a *monitor* (`runsc`, QEMU or Firecracker) and the *bridge*, to which init hands every job. In
//! the guest, the *agent* is the bridge's other half, and starts a second init that runs the jobs.
//!
//! ```text
//! supervisor ── init ── bridge ══ wire ══ agent ── init ── command
//!               └──── the jail ────┘      └───── the guest ──────┘
//! ```
//!
//! To follow a start, read `host.rs`, `bridge/mod.rs` and `agent/mod.rs`.

mod agent;
mod bridge;
mod host;
pub mod kernel;
mod monitors;
mod protocol;
mod streams;
mod terminal;
mod waits;
mod wire;

use std::fmt::Display;
use std::{env, io, process};

use bulkhead_sys::deferred::near_gate;

#[doc(hidden)]
pub use bridge::fuzzing;
pub use host::{Guest, Purpose, has_kvm};

/// Call this first in `main`. In a copy of the program that was started as a bridge, an agent or
/// a monitor's starter, it does that work and never returns.
pub fn serve_if_asked() {
    let Some(name) = env::args_os().next() else { return };
    let outcome = match name.to_str() {
        Some(bulkhead_jail::monitor::BRIDGE) => near_gate(bridge::main),
        Some(agent::IN_GVISOR | agent::IN_MACHINE) => near_gate(agent::main),
        Some(monitors::STARTER) => near_gate(monitors::become_runsc),
        _ => return,
    };
    process::exit(outcome.map_err(|error| eprintln!("{error}")).map_or(1, |()| 0));
}

/// Names the step that an error belongs to.
trait Step<T> {
    fn step(self, step: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("cannot {step}: {}", error.into())))
    }
}
