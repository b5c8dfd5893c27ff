//! The tools through the official MCP client, and sub-agents.

mod agents;
mod bash;
mod client;
mod code;
mod files;
mod http;
#[allow(dead_code, reason = "the server's tests use the rest")]
#[path = "../server/rig.rs"]
mod rig;
#[allow(dead_code, reason = "the network's tests use the rest")]
#[path = "../network/servers.rs"]
mod servers;
mod stdio;
#[path = "../support/mod.rs"]
mod support;
