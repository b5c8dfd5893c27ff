//! Fleets of servers, with a real Kubernetes API server and a real S3 server.

mod chart;
mod cluster;
#[path = "../support/mod.rs"]
mod support;
