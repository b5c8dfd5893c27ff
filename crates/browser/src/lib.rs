//! Browsers in sandboxes.
//!
//! Inside, a *worker* makes a fresh profile, starts the browser with an [`Identity`], and carries
//! its protocol over its own standard streams. Outside, that [`Link`] is either driven as a
//! [`Page`], or opened to other programs through a [`Door`].

mod door;
mod error;
mod identity;
mod link;
mod page;
mod prepare;
mod socket;
mod worker;

use std::process::ExitCode;

use bulkhead_sys::deferred::gate;
pub use door::{Door, Files, start};
pub use error::Error;
pub use identity::Identity;
pub use link::{Link, with_browser};
pub use page::{Page, Url, address};
pub use prepare::prepare;

/// Call this early in the `main` of the `bulkhead` binary. In a copy that was started to run a
/// browser or to keep its door, it does that job and gives the status to exit with.
pub fn serve_if_asked() -> Option<ExitCode> {
    Some(match std::env::args_os().nth(1)?.to_str()? {
        worker::ROLE => gate(worker::main),
        door::detached::ROLE => gate(door::detached::main),
        _ => return None,
    })
}
