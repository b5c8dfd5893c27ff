//! The desktop and the `computer` tool: real X clients on a real X server, inside the sandbox.

mod actions;
mod rig;
#[path = "../support/mod.rs"]
mod support;
mod walls;
mod watching;
