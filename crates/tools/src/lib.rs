//! Runs generated code and WebAssembly in sandboxes of their own.
//!
//! Inside each is the `bulkhead` binary, as a worker that holds the engine or the interpreter. A
//! program other than that binary names it in [`Options::launcher`](bulkhead_runtime::Options).
//!
//! ```no_run
//! use bulkhead_plan::code::Language;
//! use bulkhead_plan::{Plan, Profile, Tier};
//! use bulkhead_runtime::{Launcher, Options};
//! use bulkhead_tools::code::{Cell, Context, Interpreter};
//!
//! let mut plan = Plan::new(Profile::Agent);
//! plan.tier = Tier::Wasm;
//! let mut options = Options::default();
//! options.launcher = Launcher::Binary("/usr/local/bin/bulkhead".into());
//! let mut context = Context::start(&plan, &Interpreter::new(Language::Python), &options)?;
//! context.run(Cell::new("x = 6"), |_| {})?;
//! let outcome = context.run(Cell::new("x * 7"), |output| println!("{output:?}"))?;
//! assert_eq!(outcome.text(), Some("42"));
//! # Ok::<(), bulkhead_tools::Error>(())
//! ```

pub mod agent;
pub mod code;
mod desktop;
mod error;
mod notes;
pub mod toolbox;
pub mod wasm;
mod wire;
mod worker;

use std::process::ExitCode;

use bulkhead_runtime::kept::dial;
use bulkhead_runtime::nest;
use bulkhead_sys::deferred::gate;
pub use error::Error;

/// Call this early in the `main` of the `bulkhead` binary. In a copy that was started as a worker,
/// a helper or a keeper, it does that job and gives the status to exit with.
pub fn serve_if_asked() -> Option<ExitCode> {
    Some(match std::env::args_os().nth(1)?.to_str()? {
        worker::ROLE => gate(worker::main),
        nest::ROLE => code::nested::main(),
        code::named::ROLE => code::named::main(),
        dial::ROLE => dial::main(),
        desktop::inside::SESSION => gate(desktop::inside::session),
        desktop::inside::DRIVER => gate(desktop::inside::driver),
        role => return bulkhead_browser::serve_as(role),
    })
}
