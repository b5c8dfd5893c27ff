//! Any pod takes any call.

use std::collections::BTreeSet;

use rustix::process::geteuid;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::rig::{Fleet, NO_CGROUP, soon};
use crate::server::{Answer, Client, curl};
use crate::support::{Ran, STRANGER, installed};

fn field(items: &Value, name: &str) -> Vec<String> {
    items.as_array().unwrap().iter().map(|it| it[name].as_str().unwrap().into()).collect()
}

#[test]
fn sandboxes_go_where_there_is_room_and_lists_cover_the_fleet() {
    let stranger = geteuid().is_root().then_some(STRANGER);
    let flags = &format!("--max-sandboxes 2 {NO_CGROUP}");
    let fleet = Fleet::of(Cluster::shared(), None, flags, &[None, stranger, None]);
    let (client, other) = (fleet.client("acme"), fleet.client("other"));
    let wish = |n: u32| json!({"metadata": {"even": n.is_multiple_of(2).to_string()}});
    let made: Value = (0..6).map(|n| client.post("/v1/sandboxes", wish(n)).ok()).collect();
    let pods = field(&made, "pod");
    assert!(fleet.pods.iter().all(|pod| pods.iter().filter(|it| **it == pod.name).count() == 2));
    client.post("/v1/sandboxes", json!({})).fails(503, "no room");
    let mut ids = field(&made, "id");
    ids.reverse();

    for at in 0..3 {
        let (client, mut listed, mut after) = (fleet.via(at, &client), Vec::new(), String::new());
        loop {
            let page = client.get(&format!("/v1/sandboxes?limit=4{after}")).ok();
            assert!(page.get("unanswered").is_none());
            listed.extend(field(&page["sandboxes"], "id"));
            let Some(next) = page["next"].as_i64() else { break };
            after = format!("&after={next}");
        }
        assert_eq!(listed, ids);
        assert_eq!(fleet.via(at, &other).get("/v1/sandboxes").ok()["sandboxes"], json!([]));
    }
    let even = client.get("/v1/sandboxes?metadata=even%3Dtrue").ok();
    assert_eq!(field(&even["sandboxes"], "id"), [&*ids[1], &ids[3], &ids[5]]);
    let first = client.get("/v2/sandboxes?limit=5&order=asc");
    let next = first.head.split("x-next-token: ").nth(1).unwrap().lines().next().unwrap();
    assert_eq!(field(&first.ok(), "sandboxID")[0], ids[5]);
    let rest = client.get(&format!("/v2/sandboxes?order=asc&nextToken={next}")).ok();
    assert_eq!(field(&rest, "sandboxID"), [&*ids[0]]);

    for sandbox in made.as_array().unwrap() {
        client.at(sandbox).sh("true");
    }
    let rows = |query: &str| client.get(&format!("/v1/usage?{query}")).ok()["rows"].clone();
    let wall = |it: &Value| it["wall_seconds"].as_f64().unwrap();
    let (by_sandbox, by_tenant) = (rows("by=sandbox"), rows("by=tenant"));
    assert_eq!(
        BTreeSet::from_iter(field(&by_sandbox, "sandbox")),
        BTreeSet::from_iter(ids.clone())
    );
    assert_eq!(field(&by_tenant, "tenant"), ["acme"]);
    assert!(wall(&by_tenant[0]) >= by_sandbox.as_array().unwrap().iter().map(wall).sum());
    let calls = rows("by=call");
    assert_eq!(rows(&format!("by=call&after={}", calls[3]["number"])), json!([calls[4], calls[5]]));
    assert_eq!(client.get("/v1/usage?by=call&format=csv").text().lines().count(), 7);
    assert_eq!(other.get("/v1/usage").ok()["rows"], json!([]));

    // The room that a removal makes is found at once, before any Lease tells of it.
    client.at(&made[4]).delete("").ok();
    assert_eq!(client.post("/v1/sandboxes", json!({})).ok()["pod"], made[4]["pod"]);
}

#[test]
fn commands_files_and_ports_pass_through_another_pod() {
    let packages = std::fs::read_dir(installed("test-venv/lib")).unwrap().flatten().next().unwrap();
    let fleet = Fleet::start(&format!(
        "--mount {}/site-packages:/packages --env PYTHONPATH=/packages",
        packages.path().display()
    ));
    let (client, other) = (fleet.client("acme"), fleet.client("other"));
    let sandbox = fleet.create_on(2, &client, json!({}));
    sandbox.by(&other).get("").fails(404, "no such sandbox");
    Client { key: "wrong".into(), ..sandbox.clone() }.get("").fails(401, "token");

    // Output comes while the command runs, and its input can take another way.
    let (path, mut stream) = sandbox.start(json!({"command": "cat", "stdin": true}));
    fleet.via(1, &sandbox).send("POST", &format!("{path}/input"), "one\n").ok();
    stream.expect("one");
    fleet.via(2, &sandbox).send("POST", &format!("{path}/input?close=true"), "").ok();
    assert_eq!(stream.end()["code"], 0);

    let data: Vec<u8> = (0..6_000_000u32).map(|it| (it % 251) as u8).collect();
    let mut upload = sandbox.curl("PUT", "/files?path=data");
    Answer::of(upload.arg("--http2-prior-knowledge"), Some(&data)).ok();
    assert!(fleet.via(1, &sandbox).get("/files?path=data").body == data);
    sandbox.send("PUT", "/files?path=/usr/data", &data).fails(403, "/usr/data");

    let echo = "
from websockets.sync.server import serve
def plain(peer, request):
    if 'upgrade' not in request.headers:
        return peer.respond(200, f'{request.path}\\n{request.headers}')
upper = lambda peer: [peer.send(it.upper()) for it in peer]
with serve(upper, '127.0.0.1', 8000, process_request=plain) as server:
    print('on', flush=True)
    server.serve_forever()";
    sandbox.start(json!({"argv": ["/usr/bin/python3", "-c", echo]})).1.expect("on");
    let port = sandbox.get("/ports/8000").ok();
    let talk = "
import socket, sys
from websockets.sync.client import connect
with connect(sys.argv[1].replace('http', 'ws', 1), sock=socket.create_connection(sys.argv[2].split(':'))) as peer:
    peer.send('ping')
    print(peer.recv())";
    let mut python = fleet.pods[0].host.command(installed("test-venv").join("bin/python"));
    python.args(["-c", talk, port["url"].as_str().unwrap(), &client.url["http://".len()..]]);
    assert_eq!(Ran::of(&mut python).ok(), "PING");

    // A call that is passed on cannot reach what pods ask each other.
    let visit = |headers: &[String]| {
        let mut curl = curl();
        curl.args(headers.iter().flat_map(|it| ["-H", it])).args(["-H", "Bulkhead-Hops: 1"]);
        Answer::of(curl.arg(format!("{}/peer/news?tokens=0", client.url)), None)
    };
    let host = format!("Host: {}", port["host"].as_str().unwrap());
    let token = format!("X-Bulkhead-Token: {}", port["token"].as_str().unwrap());
    let seen = visit(&[host.clone(), token]).text();
    assert!(seen.starts_with("/peer/news") && !seen.to_lowercase().contains("bulkhead"), "{seen}");
    visit(&[host]).fails(401, "needs its token");
    visit(&[]).fails(404, "no such route");

    sandbox.sh("getent hosts unlisted.test; true");
    soon("the denial is listed", || client.get("/v1/denials").text().contains("unlisted.test"));
    let query = format!("/v1/denials?sandbox={}", sandbox.id());
    assert_eq!(field(&client.get(&query).ok()["denials"], "sandbox"), [sandbox.id()]);
    assert_eq!(other.get("/v1/denials").ok()["denials"], json!([]));
    sandbox.delete("").ok();
    fleet.via(1, &sandbox).get("").fails(404, "no such sandbox");
}

#[test]
fn an_mcp_session_and_a_repeated_create_find_their_pod_through_any_other() {
    let fleet = Fleet::start("");
    let client = fleet.client("acme");
    let post = |at, path: &str, header: &str, body: Value| {
        let mut curl = fleet.via(at, &client).curl("POST", path);
        curl.args(["-H", header, "-H", "Content-Type: application/json"]);
        curl.args(["-H", "Accept: application/json, text/event-stream"]);
        Answer::of(&mut curl, Some(body.to_string().as_bytes()))
    };
    let call =
        |method, params| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let hello = json!({
        "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"},
    });
    let opened = post(0, "/mcp", "", call("initialize", hello));
    let session = opened.head.lines().find(|line| line.starts_with("mcp-session-id")).unwrap();
    for at in 0..3 {
        let bash = json!({"name": "bash", "arguments": {"command": "echo count $((++n))"}});
        let said = post(at, "/mcp", session, call("tools/call", bash)).text();
        assert!(said.contains(&format!("count {}", at + 1)), "{said}");
    }
    post(1, "/mcp", "Mcp-Session-Id: 000000.1", call("tools/list", json!({}))).fails(404, "");

    let create = |at, key| post(at, "/v2/sandboxes", key, json!({})).ok()["sandboxID"].clone();
    let first = create(0, "Idempotency-Key: one");
    assert_eq!([1, 2].map(|at| create(at, "Idempotency-Key: one")), [first.clone(), first.clone()]);
    assert_ne!(create(1, "Idempotency-Key: two"), first);
}

#[test]
fn the_peers_port_answers_only_the_fleet() {
    let fleet = Fleet::start("");
    let notice = r"get lease fleet-1 -o jsonpath={.metadata.annotations.bulkhead/notice\.v1}";
    let notice: Value = serde_json::from_str(fleet.release.kubectl(notice).ok()).unwrap();
    for scheme in ["http", "https"] {
        let url = format!("{scheme}://{}/peer/news?tokens=0", notice["address"].as_str().unwrap());
        assert_eq!(Answer::of(curl().args(["--insecure", &url]), None).status, 0);
    }
    // A pod is let in: the list has that one's part.
    assert!(fleet.operator(0).get("/v1/sandboxes").ok().get("unanswered").is_none());
}
