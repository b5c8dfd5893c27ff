//! `bulkhead serve`, with real clients.

mod api_commands;
mod api_contract;
mod api_files;
mod api_lifecycle;
mod api_ports;
mod api_tokens;
mod dashboard;
mod desktop;
mod e2b;
mod e2b_suite;
mod python;
mod rig;
#[path = "../support/mod.rs"]
mod support;
