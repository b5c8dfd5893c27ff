//! Pulls, imports and stores container images.
//!
//! No name in an archive ever reaches the filesystem as a path. A layer is stored as numbered
//! files and a list of entries (`layer`). The lists are applied to a tree in memory (`tree`), and
//! that tree is written out, one checked name at a time, as hard links to the numbered files.

mod collect;
mod compression;
mod digest;
mod disk;
mod draft;
mod error;
mod import;
mod intake;
mod layer;
mod limits;
mod oci;
mod reference;
mod registry;
mod store;
mod tree;

pub use digest::Digest;
pub use draft::{Amendments, Draft};
pub use error::Error;
pub use limits::Limits;
pub use oci::Settings;
pub use reference::Reference;
pub use registry::{Progress, Remote};
pub use store::{Image, Listed, Store};
