//! The plain types that Bulkhead's parts exchange. Nothing here does I/O.
//!
//! A [`Plan`] says what a sandbox is granted. The policy crate makes one, a tier enforces it or
//! refuses it, and a [`Report`] says what happened.

pub mod browser;
pub mod code;
pub mod endpoint;
pub mod event;
pub mod host;
pub mod limits;
pub mod login;
pub mod network;
pub mod packet;
mod plan;
pub mod report;
pub mod request;
mod screen;
pub mod secret;
pub mod sync;
pub mod text;
mod wall;

pub use limits::Limits;
pub use network::Network;
pub use plan::{
    Access, Mount, Parent, Plan, Profile, Tier, Tool, Volume, Workspace, WorkspaceMode, check_name,
};
pub use report::{Layer, Report};
pub use screen::Screen;
pub use wall::{Accel, Hypervisor};
