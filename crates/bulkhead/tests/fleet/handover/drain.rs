//! Pods that are told to stop.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::{Value, json};

use super::start;
use crate::cluster::{Cluster, S3};
use crate::rig::{Fleet, NO_CGROUP, soon};
use crate::server::Client;
use crate::support::{Host, STRANGER};

fn rows(client: &Client, by: &str) -> Vec<Value> {
    let usage = client.get(&format!("/v1/usage?by={by}")).ok();
    assert!(usage["unanswered"].is_null(), "{usage}");
    usage["rows"].as_array().unwrap().clone()
}

fn wall(rows: &[Value], of: &Client) -> f64 {
    let row = rows.iter().find(|it| it["sandbox"] == of.id());
    row.unwrap()["wall_seconds"].as_f64().unwrap()
}

#[test]
fn a_drained_pod_hands_over_its_sandboxes_usage_and_logs() {
    let stranger = rustix::process::geteuid().is_root().then_some(STRANGER);
    let store = Some(S3::shared().store());
    let mut fleet = Fleet::of(Cluster::shared(), store, NO_CGROUP, &[None, stranger, None]);
    let client = fleet.client("acme");
    let [paused, removed, called, heard, idle] =
        [(); 5].map(|()| fleet.marked(0, &client, json!({})));
    client.post(&format!("/sandboxes/{}/pause", paused.id()), json!({})).ok();
    removed.delete("").ok();
    let (_, mut stream) = fleet.via(1, &heard).start(json!({"command": "sleep 1000"}));
    let (before, calls, old) = (rows(&client, "sandbox"), rows(&client, "call"), idle.get("").ok());

    // A client that tries again after a 503 loses no write, and has none made twice.
    let (way, stopped) = (fleet.via(2, &called), AtomicBool::new(false));
    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = |count: &u32| {
                let put = || way.send("PUT", &format!("/files?path=all/{count}"), "x");
                soon("it is written", || match put() {
                    answer if answer.status == 503 => false,
                    answer => answer.ok().is_object(),
                });
            };
            (0..).inspect(write).take_while(|_| !stopped.load(Relaxed)).count() + 1
        });
        let status = fleet.pods[0].stop();
        stopped.store(true, Relaxed);
        assert_eq!(status, Some(0));
        writer.join().unwrap()
    });
    assert_eq!(way.sh("ls all | wc -l"), written.to_string());
    assert!(stream.end()["message"].as_str().unwrap().contains("its processes have ended"));

    fleet.until(1, 0, "gone");
    assert_eq!(fleet.pods[0].logged("drained")[0]["left"], 0);
    let (client, new) = (fleet.via(1, &client), fleet.via(1, &idle).get("").ok());
    assert_eq!((&new["state"], &new["moves"]), (&json!("running"), &json!(1)));
    assert_eq!(new["expires_ms"], old["expires_ms"]);
    assert_eq!(fleet.via(1, &paused).get("").ok()["state"], "paused");

    let after = rows(&client, "sandbox");
    assert_eq!(after.len(), before.len());
    for still in [&paused, &removed] {
        assert!((wall(&after, still) - wall(&before, still)).abs() < 1e-6);
    }
    assert!(wall(&after, &idle) > wall(&before, &idle));
    let later = rows(&client, "call");
    let same = |a: &Value, b: &Value| {
        (&a["sandbox"], &a["started_ms"]) == (&b["sandbox"], &b["started_ms"])
    };
    assert!(calls.iter().all(|call| later.iter().filter(|it| same(it, call)).count() == 1));

    let connected = client.post(&format!("/sandboxes/{}/connect", paused.id()), json!({}));
    assert_eq!(connected.status, 201, "{}", connected.text());
    for sandbox in [&paused, &heard, &idle] {
        assert!(matches!(fleet.copies(sandbox)[..], [1 | 2]));
        fleet.via(2, sandbox).has_its_mark();
        let log = fleet.via(1, sandbox).get("/audit").text();
        let places = [">mark", "adopt", "cat mark"].map(|it| log.find(it));
        assert!(places[0].is_some() && places.is_sorted(), "{log}");
    }

    // A stored log that was edited is not shown.
    let key = &fleet.objects(&format!("audit/{}", called.id()))[0];
    let text = String::from_utf8(fleet.object(key)).unwrap();
    fleet.put_object(key, text.replace(">mark", ">dark").as_bytes());
    way.get("/audit").fails(422, "was edited");
}

#[test]
fn what_no_pod_can_take_stays_on_the_volume() {
    let mut fleet = start("--drain-time 60s", 2);
    let client = fleet.client("acme");
    let import = |host: &Host| {
        host.write("file", "of the image");
        host.outside("tar cf root.tar file && bulkhead image import root.tar own").ok();
    };
    import(&fleet.pods[0].host);
    fleet.pods[1].stop();
    let (special, plain) = (client.create(json!({"image": "own"})), client.create(json!({})));
    special.send("PUT", "/files?path=mark", "mine").ok();

    // There is no other pod.
    fleet.pods[0].stop();
    assert_eq!(fleet.pods[0].logged("left_on_volume").len(), 2);
    fleet.pods.iter_mut().for_each(|it| it.spawn());
    fleet.settle();

    // The other has not got the image.
    fleet.pods[0].stop();
    assert_eq!((fleet.copies(&special), fleet.copies(&plain)), (vec![0], vec![1]));
    let why = &fleet.pods[0].logged("not_handed_over")[0]["error"];
    assert!(why.as_str().unwrap().contains("no image `own`; its operator"), "{why}");
    fleet.until(1, 0, "stopped");
    fleet.via(1, &special).get("").fails(503, "no image `own`");

    import(&fleet.pods[1].host);
    let read = |path| fleet.via(1, &special).get(&format!("/files?path={path}")).text();
    assert_eq!([read("mark"), read("/file")], ["mine", "of the image"]);
}
