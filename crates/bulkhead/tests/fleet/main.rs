//! Fleets of servers, with a real Kubernetes API server and a real S3 server.

mod chart;
mod cluster;
mod e2b;
#[path = "../server/e2b_suite.rs"]
mod e2b_suite;
mod handover;
mod outage;
mod pod;
mod ready;
mod rig;
mod routing;
#[path = "../server/rig.rs"]
#[expect(dead_code, reason = "these tests start their servers otherwise")]
mod server;
#[path = "../support/mod.rs"]
mod support;
mod tokens;
