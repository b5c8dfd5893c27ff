//! Snapshots from any pod, with a store and without.

use serde_json::{Value, json};

use super::start;
use crate::cluster::{Cluster, S3, Store};
use crate::rig::{Fleet, soon};
use crate::server::Client;

fn names(client: &Client) -> Vec<Value> {
    let all = client.get("/v1/snapshots").ok();
    all["snapshots"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect()
}

fn any_pod_takes_any_call(fleet: &Fleet) {
    let (client, stranger) = (fleet.client("acme --max-snapshots 2"), fleet.client("other"));
    let ways = [0, 1].map(|at| fleet.via(at, &client));
    let [first, second, reader] = [0, 1, 1].map(|at| fleet.marked(at, &client, json!({})));
    let restored = |name: &str| {
        reader.post("/restore", json!({"name": name})).ok();
        reader.sh("cat mark")
    };
    let take = |of: &Client, name: &str| of.post("/snapshots", json!({"name": name}));
    let replace = |of: &Client| {
        client.post(&format!("/sandboxes/{}/snapshots", of.id()), json!({"name": "a"}))
    };

    take(&first, "a").ok();
    take(&second, "a").fails(409, "already");
    assert_eq!(restored("a"), first.id());
    assert_eq!(fleet.create_on(1, &client, json!({"snapshot": "a"})).sh("cat mark"), first.id());
    assert_eq!(names(&stranger), [""; 0]);
    stranger.post("/v1/sandboxes", json!({"snapshot": "a"})).fails(404, "no snapshot");
    stranger.delete("/v1/snapshots/..%2F..%2Facme%2Fnames%2Fa").fails(404, "no snapshot");

    // The reader's pod has a copy of what the name meant before.
    first.sh("echo changed >mark");
    replace(&first).ok();
    assert_eq!(restored("a"), "changed");
    replace(&second).ok();
    let made = ways[0].post("/sandboxes", json!({"templateID": "a"})).ok();
    assert_eq!(client.at(&json!({"id": made["sandboxID"]})).sh("cat mark"), second.id());

    take(&first, "b").ok();
    take(&second, "c").fails(429, "2 snapshots");
    assert_eq!(restored("b"), "changed");
    for way in &ways {
        assert_eq!(names(way), ["a", "b"]);
        assert_eq!(way.get("/snapshots").ok().as_array().unwrap().len(), 2);
    }
    ways[0].delete("/v1/snapshots/b").ok();
    reader.post("/restore", json!({"name": "b"})).fails(404, "no snapshot");
    ways[0].delete("/templates/a").ok();
    ways[1].get("/templates/aliases/a").fails(404, "neither a snapshot");
    assert_eq!(names(&ways[1]), [""; 0]);
}

#[test]
fn with_a_store() {
    let fleet = start("", 2);
    any_pod_takes_any_call(&fleet);
    assert_eq!(fleet.objects("snapshots/"), [""; 0]);
}

#[test]
fn without_a_store_and_then_with_one() {
    let mut fleet = Fleet::of(Cluster::shared(), None, "", &[None; 2]);
    any_pod_takes_any_call(&fleet);
    let client = fleet.client("third");
    let sandbox = fleet.marked(1, &client, json!({}));
    sandbox.post("/snapshots", json!({"name": "far"})).ok();
    assert_eq!(sandbox.act("pause")["stored"], false);

    fleet.pods[1].stop();
    let listed = client.get("/v1/snapshots");
    assert_eq!(listed.ok(), json!({"snapshots": [], "unanswered": ["fleet-1"]}));
    for answer in [listed, client.get("/snapshots")] {
        assert!(answer.head.contains("bulkhead-unanswered: fleet-1"));
    }
    client
        .post("/v1/sandboxes", json!({"snapshot": "far"}))
        .fails(503, "fleet-1, which did not answer");

    fleet.pods[0].kill();
    let store: &Store = fleet.store.insert(S3::shared().store());
    for pod in &mut fleet.pods {
        pod.flags += &format!(" --store {}", store.url);
        pod.variables.extend(store.variables());
        pod.spawn();
    }
    fleet.settle();
    let client = fleet.via(0, &client);
    soon("the snapshot is stored", || names(&client) == ["far"]);
    soon("the pause is stored", || fleet.via(0, &sandbox).get("").ok()["stored"] == true);
    assert_eq!(
        fleet.create_on(0, &client, json!({"snapshot": "far"})).sh("cat mark"),
        sandbox.id()
    );
}

#[test]
fn an_object_that_was_changed_or_swapped_is_refused() {
    let fleet = start("", 2);
    let (client, other) = (fleet.client("acme"), fleet.client("other"));
    fleet.marked(0, &client, json!({})).post("/snapshots", json!({"name": "a"})).ok();
    let reader = fleet.marked(1, &client, json!({}));

    fleet.put_object("snapshots/other/names/a", &fleet.object("snapshots/acme/names/a"));
    other.post("/v1/sandboxes", json!({"snapshot": "a"})).fails(422, "not written under this name");
    other.delete("/v1/snapshots/a").ok();

    let key = &fleet.objects("snapshots/acme/files/")[0];
    let whole = fleet.object(key);
    fleet.put_object(key, &whole[..whole.len() - 1]);
    reader.post("/restore", json!({"name": "a"})).fails(422, "damaged");
    reader.has_its_mark();
    fleet.put_object(key, &whole);
    reader.post("/restore", json!({"name": "a"})).ok();
}
