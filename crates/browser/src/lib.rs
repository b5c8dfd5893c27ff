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
#[doc(hidden)]
pub use door::fuzzing;
pub use door::{Door, Files, start};
pub use error::Error;
pub use identity::Identity;
pub use link::{Link, with_browser};
pub use page::{Page, Url, address};
pub use prepare::prepare;

/// If the `bulkhead` binary's first argument, `role`, tells it to run a browser or to keep its
/// door, this does that job and gives the status to exit with.
#[inline]
pub fn serve_as(role: &str) -> Option<ExitCode> {
    Some(match role {
        worker::ROLE => gate(worker::main),
        door::detached::ROLE => gate(door::detached::main),
        _ => return None,
    })
}
