//! Runs WebAssembly within limits, in the calling process.
//!
//! A [`Program`] is a WASI preview 1 module or a preview 2 component. A [`Guest`] is an interpreter
//! that `bulkhead setup wasm` has built. Both start with nothing but their [`Grants`]. The engine
//! is the only wall here: `bulkhead wasm` and `bulkhead code` put the native jail around it.
//!
//! ```
//! use bulkhead_plan::report::Reason;
//! use bulkhead_wasm::{Engine, Grants, Limits, Output, Program, Settings};
//!
//! let engine = Engine::new(&Settings::default())?;
//! let endless = engine.compile(br#"(module (func (export "_start") (loop br 0)))"#)?;
//! let mut limits = Limits::default();
//! limits.fuel = Some(1_000_000);
//! let verdict = Program::new(&endless)?.run(&Grants::default(), &limits, |_: Output<'_>| Ok(()))?;
//! assert_eq!(verdict.exit.reason, Reason::OutOfFuel);
//! # Ok::<(), bulkhead_wasm::Error>(())
//! ```

mod engine;
mod error;
mod grants;
mod guest;
mod host;
mod http;
mod javascript;
mod limits;
mod line;
mod program;
mod python;
pub mod sources;

pub use engine::{Compiled, ENGINE, Engine, MAX_MODULE_BYTES, Settings, check_header};
pub use error::Error;
pub use grants::{Folder, Grants};
pub use guest::{Guest, Session};
pub use javascript::preinitialise_javascript;
pub use limits::{GRACE, Limits};
pub use line::{Interrupter, Output, Sink};
pub use program::Program;
