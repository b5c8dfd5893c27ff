//! The dashboard, in Chromium.

use std::path::Path;

use crate::support::{Host, Ran, installed};

/// `BULKHEAD_SCREENSHOTS` names a folder for a picture of each page.
#[test]
fn the_dashboard_works_in_chromium() {
    let host = Host::new();
    let mut node = host.offline(installed("test-conda/bin/node"));
    node.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/server/dashboard/pages.js"));
    node.envs(std::env::vars().filter(|(name, _)| name == "BULKHEAD_SCREENSHOTS"));
    Ran::of(node.env("NODE_PATH", installed("test-node/node_modules"))).ok();
}
