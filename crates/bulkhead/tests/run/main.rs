//! What `bulkhead run` promises, on the real kernel.

mod processes;
#[path = "../support/mod.rs"]
mod support;
