//! Serves sandboxes over HTTP and MCP.
//!
//! The [`manager`] holds the tenants' sandboxes and enforces their ceilings, quotas and access
//! lists. Each protocol is a thin adapter over it, and `http` joins them on one port.

mod api;
mod dashboard;
mod db;
mod e2b;
mod error;
mod fleet;
mod handover;
mod http;
mod log;
mod manager;
pub mod mcp;
mod ready;
mod settings;
pub mod tokens;

pub use error::Error;
pub use http::Server;
pub use settings::{FleetSettings, Prices, Settings, Tls};
