//! The network, secrets and inspection: real clients in the real binary, against servers on
//! loopback.

mod audit;
mod blocked;
mod databases;
mod egress;
mod forward;
mod guidance;
mod inspection;
mod kept;
mod logins;
mod ports;
mod process_tier;
mod proxy;
mod rules;
mod secrets;
mod servers;
mod stored;
#[path = "../support/mod.rs"]
mod support;
