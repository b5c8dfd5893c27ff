//! Long-lived sandboxes, through the real binary.

mod commands;
mod copy;
mod crashes;
mod disk;
mod lifecycle;
mod review;
mod snapshots;
mod stored;
#[path = "../support/mod.rs"]
mod support;
