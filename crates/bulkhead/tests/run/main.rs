//! What `bulkhead run` promises, on the real kernel.

mod doctor;
mod files;
mod git;
mod jail;
mod limits;
mod processes;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
mod tools;
