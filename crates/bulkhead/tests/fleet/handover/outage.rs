//! The API server and the store go away, and come back.

use serde_json::json;

use super::start;
use crate::cluster::{Cluster, S3};
use crate::rig::{Fleet, soon};
use crate::support::Ran;

#[test]
fn without_the_api_server_only_a_stored_sandbox_has_to_wait() {
    let cluster = Cluster::start();
    let fleet = Fleet::of(&cluster, Some(S3::shared().store()), "", &[None; 2]);
    let client = fleet.client("acme");
    let [stored, resumed, removed] =
        [(); 3].map(|()| fleet.via(1, &fleet.marked(0, &client, json!({}))));
    stored.post("/snapshots", json!({"name": "old"})).ok();
    [&stored, &resumed, &removed].iter().for_each(|it| it.store());
    [&resumed, &removed].iter().for_each(|it| _ = it.act("resume"));

    cluster.stop_api();
    stored.post("/resume", json!({})).fails(503, "API server");
    stored.post("/restore", json!({"name": "old"})).fails(503, "API server");
    stored.post("/rules", json!({"deny": ["a.test"]})).fails(503, "API server");
    stored.delete("").fails(503, "API server");
    removed.delete("").ok();
    assert_eq!(resumed.act("pause")["stored"], false);
    resumed.act("resume");
    resumed.has_its_mark();
    resumed.act("pause");

    cluster.start_api();
    stored.patiently("resume");
    stored.has_its_mark();
    soon("the pause is stored", || resumed.get("").ok()["stored"] == true);
    soon("the removal is finished", || !fleet.claims().contains(removed.id()));
    assert_eq!(fleet.objects(&format!("sandboxes/{}", removed.id())), [""; 0]);
}

#[test]
fn without_the_store_sandboxes_go_on_and_nothing_is_lost() {
    let mut fleet = start("--drain-time 3s", 2);
    let client = fleet.client("acme");
    let [stored, other, removed] = [(); 3].map(|()| fleet.marked(0, &client, json!({})));
    stored.store();

    fleet.bucket().relay.cut();
    stored.act("resume");
    stored.has_its_mark();
    assert_eq!(stored.act("pause")["stored"], false);
    removed.delete("").ok();
    other.post("/snapshots", json!({})).fails(503, "in the store");
    client.get("/v1/snapshots").fails(503, "in the store");
    client.post("/sandboxes", json!({"templateID": "base"})).ok();

    // A drain gives up in time.
    assert_eq!(fleet.pods[0].stop(), Some(0));
    assert_eq!(fleet.count(0, "left_on_volume", &other), 1);
    fleet.pods[0].spawn();
    fleet.settle();
    fleet.via(1, &other).has_its_mark();

    fleet.bucket().relay.mend();
    soon("the pause is stored", || fleet.via(1, &stored).get("").ok()["stored"] == true);
    soon("the log is stored", || fleet.objects(&format!("audit/{}", removed.id())).len() == 1);
}

#[test]
fn a_store_without_credentials_is_refused_at_the_start() {
    let mut fleet = start("", 1);
    let pod = &mut fleet.pods[0];
    pod.kill();
    let words = format!("serve --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 {}", pod.flags);
    let mut serve = pod.command(&words);
    // Even if the guard were lost, nothing would leave this machine.
    serve.env("AWS_METADATA_ENDPOINT", format!("http://{}", fleet.bucket().relay.address));
    serve.env("AWS_ACCESS_KEY_ID", "").env_remove("AWS_SECRET_ACCESS_KEY");
    Ran::of(&mut serve).fails("no credentials; set AWS_ACCESS_KEY_ID");
}
