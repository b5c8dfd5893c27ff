//! What an earlier version left in a bucket and in a claim.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::start;
use crate::rig::soon;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/bucket-v1");

#[test]
fn a_sandbox_and_a_snapshot_of_version_1_are_taken_up() {
    let mut fleet = start("--allow a.test", 1);
    let read = |name: &str| fs::read(Path::new(SAMPLE).join(name)).unwrap();
    let objects: Value = serde_json::from_slice(&read("objects.json")).unwrap();
    for (file, key) in objects.as_object().unwrap() {
        fleet.put_object(key.as_str().unwrap(), &read(file));
    }
    fleet.pods[0].kill();
    fleet.release.kubectl(&format!("patch secret fleet-state --patch-file {SAMPLE}/key.json")).ok();
    fleet.release.kubectl(&format!("create -f {SAMPLE}/claim.json")).ok();
    fleet.pods[0].spawn();
    fleet.settle();

    let client = fleet.client("acme");
    soon("it is adopted", || client.listed().len() == 1);
    let sandbox = client.at(&json!({"id": client.listed()[0]}));
    let shown = sandbox.act("resume");
    assert_eq!((&shown["metadata"], &shown["grants"]["pids"]), (&json!({"k": "v"}), &json!(99)));
    assert_eq!(shown["grants"]["allow"], json!(["a.test"]));
    assert_eq!(sandbox.sh("cat mark; echo $WORD"), "paused\nhello");
    assert!(sandbox.get("/usage").ok()["cpu_seconds"].as_f64().unwrap() > 0.05);
    sandbox.post("/restore", json!({"name": "first"})).ok();
    assert_eq!(sandbox.sh("cat mark"), "snapshot");
}
