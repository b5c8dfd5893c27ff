//! A pod is killed or hangs, or the API server is down. These fleets have no store.

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::Cluster;
use crate::rig::{Fleet, soon};
use crate::server::Answer;
use crate::support::{Host, Ran, installed};

#[test]
fn a_killed_pods_sandboxes_give_a_clear_error_until_it_is_back() {
    let mut fleet = Fleet::start("");
    let client = fleet.client("acme");
    let [kept, lost] = [1, 2].map(|at| fleet.create_on(at, &client, json!({})));
    lost.sh("echo mine >file");
    let (_, mut stream) = lost.start(json!({"command": "sleep 999"}));
    fleet.pods[2].kill();
    assert!(stream.is_cut());

    // Before its Lease has run out, and after.
    for state in [None, Some("down")] {
        state.inspect(|state| fleet.until(0, 2, state));
        let answer = lost.get("");
        answer.fails(503, r#""code":"pod_unavailable","message":"the pod fleet-2 "#);
        assert!(answer.head.contains("retry-after"));
        client.get(&format!("/sandboxes/{}", lost.id())).fails(503, r#"{"code":503,"#);
        let mut inside = client.curl("POST", "/process.Process/List");
        inside.args(["-H", &format!("E2b-Sandbox-Id: {}", lost.id())]);
        Answer::of(&mut inside, Some(b"{}")).fails(503, r#"{"code":"unavailable","#);

        assert_eq!(kept.sh("echo fine"), "fine");
        for _ in 0..3 {
            client.create(json!({})).delete("").ok();
        }
        let list = client.get("/v1/sandboxes").ok();
        assert_eq!(
            json!([list["sandboxes"][0]["id"], list["unanswered"]]),
            json!([kept.id(), ["fleet-2"]])
        );
        for path in ["/v2/sandboxes", "/v1/usage", "/v1/usage?format=csv", "/v1/denials"] {
            assert!(client.get(path).head.contains("bulkhead-unanswered: fleet-2"), "{path}");
        }
    }
    let list = "
import sys, bulkhead_sandbox
with bulkhead_sandbox.Client(url=sys.argv[1], token=sys.argv[2]) as client:
    print(*(it.pod for it in client.list()))";
    let mut python =
        fleet.pods[0].host.command(installed("test-venvs").join("python-agents/bin/python"));
    python.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../../python/src"));
    let listed = Ran::of(python.args(["-B", "-c", list, &client.url, &client.key]));
    assert!(listed.ok() == "fleet-1" && listed.stderr.contains("leaves out fleet-2"), "{listed:?}");

    fleet.pods[2].spawn();
    fleet.settle();
    assert_eq!(lost.sh("cat file"), "mine");

    // With no store, a pod that stops keeps its sandboxes. One that never had any leaves no trace.
    assert_eq!(fleet.pods[2].stop(), Some(0));
    fleet.until(0, 2, "stopped");
    lost.get("").fails(503, "the pod fleet-2 is down");
    fleet.add(Host::new(), "").spawn();
    fleet.until(0, 3, "ready");
    assert_eq!(fleet.pods[3].stop(), Some(0));
    fleet.until(0, 3, "gone");
}

#[test]
fn calls_to_a_pod_that_hangs_end_with_an_error() {
    let fleet = Fleet::start("");
    let sandbox = fleet.create_on(1, &fleet.client("acme"), json!({}));
    let (_, mut stream) = sandbox.start(json!({"command": "sleep 999"}));
    fleet.pods[1].signal(Signal::STOP);
    sandbox.get("").fails(503, "pod_unavailable");
    assert!(stream.is_cut());
    fleet.pods[1].signal(Signal::CONT);
    fleet.until(0, 1, "ready");
    assert_eq!(sandbox.sh("pgrep -c sleep"), "1");
}

#[test]
fn the_fleet_serves_on_while_the_api_server_is_down() {
    let cluster = Cluster::start();
    let mut fleet = Fleet::of(&cluster, None, "", &[None; 3]);
    let client = fleet.client("acme");
    let sandbox = fleet.create_on(1, &client, json!({}));
    fleet.add(Host::new(), "");
    cluster.stop_api();
    soon("each has noticed", || (0..3).all(|at| !fleet.pods[at].logged("cluster_lost").is_empty()));
    fleet.pods[0].ask("token revoke acme").refused("API server");
    fleet.pods[3].spawn();
    let newcomer = fleet.via(3, &client);
    soon("it says why it waits", || newcomer.get("/ready").text().contains("API server"));
    newcomer.get("/v1/me").fails(503, "API server");

    // The pods find out among themselves which are alive.
    fleet.pods[2].kill();
    fleet.until(0, 2, "down");
    assert_eq!(fleet.seen(0, 1)["state"], "ready");
    client.get("/ready").ok();
    assert_eq!(sandbox.sh("echo on"), "on");
    let second = fleet.create_on(1, &client, json!({}));
    let list = client.get("/v1/sandboxes").ok();
    assert_eq!(
        json!([list["sandboxes"][0]["id"], list["unanswered"]]),
        json!([second.id(), ["fleet-2"]])
    );

    cluster.start_api();
    fleet.settle();
    assert_eq!(fleet.via(3, &second).sh("echo on"), "on");
    fleet.pods[3].ask("token revoke acme").ok();
    soon("it is refused", || sandbox.get("").status == 401);
}
