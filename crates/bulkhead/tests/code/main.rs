//! The wasm tier, `bulkhead code` and nesting, in the real binary with the real guests.

mod conformance;
mod contexts;
mod guests;
mod languages;
mod library;
mod modules;
mod nesting;
#[allow(dead_code, reason = "the network's tests use the rest")]
#[path = "../network/servers.rs"]
mod servers;
mod setup;
#[path = "../support/mod.rs"]
mod support;
