//! What `bulkhead run` promises, on the real kernel.

mod doctor;
mod files;
mod git;
mod jail;
mod library;
mod limits;
mod process_tier;
mod processes;
mod second_kernel;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
mod tools;
