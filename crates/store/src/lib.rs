//! The files of sandboxes that outlast a command.
//!
//! A sandbox's files are two [`Stacks`] of layers, which the jail mounts as overlays. Only the top
//! layer is ever written to, so a snapshot or a fork is a list of the layers below it.
//!
//! Whatever is in a layer, or under a [`Root`], may be a sandbox's work and may change while it is
//! read. It is reached one name at a time from a descriptor, and no link in it leads out.

mod archive;
mod capture;
mod copy;
mod dir;
mod error;
mod layers;
mod merged;
pub mod record;
pub mod review;
mod root;
mod snapshots;
mod tree;
mod volumes;

pub use archive::ImportLimits;
pub use copy::{Copied, copy};
pub use dir::{Dir, Kind, Meta};
pub use error::Error;
pub use layers::{Pins, Stacks, Store};
pub use root::Root;
pub use snapshots::Snapshot;
pub use tree::{MAX_DEPTH, measure, remove as remove_tree};
pub use volumes::VolumeInUse;
