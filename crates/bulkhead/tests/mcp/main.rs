//! The tools through the official MCP client, and sub-agents.

mod agents;
mod bash;
mod client;
mod code;
mod files;
#[allow(dead_code, reason = "the network's tests use the rest")]
#[path = "../network/servers.rs"]
mod servers;
mod stdio;
#[path = "../support/mod.rs"]
mod support;
