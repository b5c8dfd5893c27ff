//! Private modules that stand alone, compiled a second time. Most of their crates would bring
//! Wasmtime and SQLite into the fuzzer.

#![allow(dead_code)]

#[path = "../../crates/tools/src/toolbox/document.rs"]
pub mod document;
#[path = "../../crates/server/src/e2b/frames.rs"]
pub mod frames;
#[path = "../../crates/tools/src/desktop/geometry.rs"]
pub mod geometry;
#[path = "../../crates/store/src/review/git_index.rs"]
mod git_index;
#[path = "../../crates/tools/src/desktop/keys.rs"]
pub mod keys;
#[path = "../../crates/server/src/http/pass.rs"]
pub mod pass;

pub fn same_index(one: &[u8], other: &[u8]) -> bool {
    git_index::same(one, other)
}

/// What `document` takes from its own crate.
pub mod error {
    pub type Result<T, E = String> = std::result::Result<T, E>;

    pub fn refused<T>(why: impl Into<String>) -> Result<T> {
        Err(why.into())
    }
}
