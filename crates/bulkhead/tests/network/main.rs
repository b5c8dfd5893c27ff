//! The network, secrets and inspection: real clients in the real binary, against servers on
//! loopback.

mod databases;
mod egress;
mod forward;
mod inspection;
mod ports;
mod proxy;
mod rules;
mod secrets;
mod servers;
#[path = "../support/mod.rs"]
mod support;
