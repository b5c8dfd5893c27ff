//! Tokens, tenants, ceilings and quotas.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::thread;

use serde_json::{Value, json};

use crate::rig::{Answer, Client, Server, curl};
use crate::support::{Host, Ran, eventually};

/// Each operation of the OpenAPI document, as its method and its path with `id` filled in.
fn operations(client: &Client, id: &str) -> Vec<(String, String)> {
    let document = client.get("/v1/openapi.json").ok();
    let paths = document["paths"].as_object().unwrap().iter();
    let each =
        paths.flat_map(|(path, item)| item.as_object().unwrap().keys().map(move |it| (it, path)));
    let fill = |path: &str| {
        let parts = path.split('/').map(|it| match it {
            "{id}" => id,
            _ if it.starts_with('{') => "1",
            _ => it,
        });
        parts.collect::<Vec<_>>().join("/")
    };
    each.map(|(method, path)| (method.to_uppercase(), fill(path))).collect()
}

#[test]
fn every_call_needs_a_token_and_no_call_reaches_another_tenants_sandbox() {
    let host = Host::new();
    let server = Server::start(&host, "");
    let (client, other) = (server.client("a"), server.client("b"));
    let sandbox = client.create(json!({}));
    let all = operations(&client, sandbox.id());
    assert!(all.len() > 35);
    for (method, path) in
        all.iter().chain(&["/metrics", "/v1/openapi.json"].map(|it| ("GET".into(), it.into())))
    {
        let bare = Answer::of(curl().args(["-X", method, &format!("{}{path}", server.url)]), None);
        assert!(bare.status == 401 && bare.head.contains("www-authenticate"), "{method} {path}");
        if path.contains(sandbox.id()) {
            other.send(method, path, "{}").fails(404, "no_sandbox");
        }
    }
    assert_eq!(other.get("/v1/sandboxes").ok()["sandboxes"], json!([]));
    assert_eq!(
        other.get(&format!("/v1/usage?by=sandbox&sandbox={}", sandbox.id())).ok()["rows"],
        json!([])
    );
    Answer::of(curl().arg(format!("{}/health", server.url)), None).ok();
    for words in ["second --tenant a", "chief --operator"] {
        assert_eq!(sandbox.by(&server.client(words)).sh("echo in"), "in");
    }
    let stored = host.outside(&format!("cat ../state/server/* | grep -ac {}", &client.key[4..]));
    assert_eq!(stored.stdout, "0\n");
}

#[test]
fn a_revoked_or_expired_token_stops_working_also_in_open_streams() {
    let host = Host::new();
    let server = Server::start(&host, "");
    let (client, brief) = (server.client("a"), server.client("brief --expires 100ms"));
    let sandbox = client.create(json!({}));
    let (command, mut stream) = sandbox.start(json!({"argv": ["sleep", "999"]}));
    server.lab.ask("token create a").refused("already");
    server.lab.ask("token revoke typo a").refused("no token");
    sandbox.get("").fails(401, "revoked");
    assert!(stream.is_cut());
    eventually("it expires", || brief.get("/v1/me").text().contains("expired"));
    let states: Vec<_> = server.lab.json("token ls")["tokens"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["state"].clone())
        .collect();
    assert_eq!(states, ["revoked", "expired"]);
    // The name is free again, and the tenant's work is unharmed.
    sandbox.by(&server.client("a")).post(&format!("{command}/signal"), json!({"signal": 9})).ok();
    server.lab.ask("token create c --mount /etc").refused("cannot set `files.mounts`");
    server.lab.ask("token create c --tenant ../x").refused("not a name");
}

/// A server on loopback that tells each request's head.
fn upstream() -> (u16, mpsc::Receiver<String>) {
    let (listener, (heads, heard)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            _ = heads.send(lines.take_while(|it| !it.is_empty()).collect::<Vec<_>>().join("\n"));
            _ = stream
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nhi");
        }
    });
    (port, heard)
}

#[test]
fn a_client_gets_less_than_its_ceiling_and_never_more() {
    let (host, (port, heard)) = (Host::new(), upstream());
    let pins = ["a.test", "x.b.test", "no.b.test", "c.test"]
        .map(|it| format!("--resolve {it}:80=127.0.0.1:{port}"));
    let server = Server::start(
        &host,
        &format!(
            "--memory 256M --allow a.test --allow *.b.test --deny no.b.test {}",
            pins.join(" ")
        ),
    );
    let (client, operator) = (server.client("a"), server.client("o --operator"));
    for (wish, problem) in [
        (json!({"memory_bytes": 257 << 20}), "memory is above"),
        (json!({"pids": 257}), "pids is above"),
        (json!({"allow": ["c.test"]}), "no rule that covers"),
        (json!({"allow": ["a.test:22"]}), "no rule that covers"),
        (json!({"allow": ["*.test"]}), "no rule that covers"),
        (json!({"secrets": ["HOME"]}), "no secret"),
        (json!({"gpu": ["all"]}), "no GPU"),
        (json!({"tools": ["subagents"]}), "no tool"),
        (json!({"tier": "process"}), "no stronger"),
    ] {
        client.post("/v1/sandboxes", wish).fails(403, problem);
    }
    client.post("/v1/sandboxes", json!({"image": "example.test/any"})).fails(404, "has no image");

    let reached = |sandbox: &Client| {
        sandbox.sh("for it in a x.b no.b c; do curl -sfm 20 -o /dev/null http://$it.test && echo -n $it,; done; true")
    };
    let less = client.create(json!({"allow": ["x.b.test"], "memory_bytes": 128 << 20}));
    assert_eq!(
        (reached(&client.create(json!({}))), reached(&less)),
        ("a,x.b,".into(), "x.b,".into())
    );
    assert_eq!(less.get("").ok()["grants"]["memory_bytes"], 128 << 20);
    less.post("/rules", json!({"allow": ["c.test"]})).fails(403, "no rule that covers");
    less.post("/rules", json!({"remove_deny": ["no.b.test"]})).fails(403, "only an operator");
    less.post("/rules", json!({"allow": ["a.test", "no.b.test"]})).ok();
    less.by(&operator).post("/rules", json!({"allow": ["c.test"], "deny": ["x.b.test"]})).ok();
    less.post("/rules", json!({"remove_deny": ["x.b.test"]})).fails(403, "only an operator");
    assert_eq!(reached(&less), "a,c,");
    less.post("/fork", json!({})).fails(403, "more than this token");
    let records = less.get("/audit?limit=1000").ok()["records"].clone();
    let is_denial = |it: &Value| it["host"] == "c.test" && it["decision"]["allowed"] == false;
    assert!(records.as_array().unwrap().iter().any(is_denial) && records[0]["plan"].is_null());

    // A token narrows the policy, and cannot widen it.
    let narrow = server.client("n --memory 1G --pids 32 --allow *.test");
    let ceiling = narrow.get("/v1/me").ok()["ceiling"].clone();
    assert_eq!((&ceiling["memory_bytes"], &ceiling["pids"]), (&json!(256 << 20), &json!(32)));
    assert_eq!(reached(&narrow.create(json!({}))), "a,x.b,");
    assert!(heard.try_iter().all(|head| !head.contains("no.b.test")));
}

#[test]
fn a_tenants_secret_is_its_own() {
    let host = Host::new();
    let server = Server::start(&host, "--allow a.test");
    Ran::of(host.command("sh").args(["-c", "printf value-of-a | bulkhead secret set A_KEY"])).ok();
    let (owner, other) = (server.client("a --secret A_KEY@a.test"), server.client("b"));
    let handle = owner.create(json!({})).sh("echo $A_KEY");
    assert!(!handle.is_empty() && !handle.contains("value-of-a"));
    assert_eq!(owner.create(json!({"secrets": []})).sh("echo $A_KEY"), "");
    assert_eq!(other.create(json!({})).sh("echo $A_KEY"), "");
    other.post("/v1/sandboxes", json!({"secrets": ["A_KEY"]})).fails(403, "no secret");
}

#[test]
fn a_tool_that_is_not_granted_is_unlisted_refused_and_logged_on_every_route() {
    let host = Host::new();
    let server = Server::start(&host, "");
    let (client, reader) = (server.client("a"), server.client("r --tenant a --tool text_editor"));
    let (full, limited) =
        (client.create(json!({})), client.create(json!({"tools": ["text_editor"]})));
    let calls = [
        ("POST", "/commands", json!({"command": "true"})),
        ("GET", "/commands", json!({})),
        ("GET", "/ports/80", json!({})),
        ("POST", "/tools/bash", json!({"command": "true"})),
        ("POST", "/code", json!({"code": "1"})),
        ("POST", "/tools/run_code", json!({"code": "1"})),
        ("PUT", "/files?path=x", json!({})),
        ("GET", "/files?path=x", json!({})),
        ("POST", "/files/mkdir", json!({"path": "y"})),
        ("POST", "/tools/download_file", json!({"path": "x"})),
    ];
    for (method, path, body) in &calls {
        full.send(method, path, body.to_string()).ok();
        limited.send(method, path, body.to_string()).fails(403, "not granted");
        full.by(&reader).send(method, path, body.to_string()).fails(403, "not granted");
    }
    for sandbox in [limited, full.by(&reader)] {
        let tools = sandbox.get("/tools").ok()["tools"].clone();
        assert_eq!((&tools[0]["name"], &tools[1]), (&json!("text_editor"), &Value::Null));
        let made = sandbox
            .post("/tools/text_editor", json!({"command": "create", "path": "z", "file_text": ""}));
        assert_eq!(made.ok()["is_error"], false);
        let records = sandbox.get("/audit?limit=1000").ok()["records"].clone();
        let refused =
            records.as_array().unwrap().iter().filter(|it| it["decision"]["allowed"] == false);
        assert_eq!(refused.count(), calls.len());
    }
}

#[test]
fn overload_is_told_when_to_come_back_and_running_work_goes_on() {
    let host = Host::new();
    let server = Server::start(&host, "--max-sandboxes 3");
    let (few, small) =
        (server.client("few --max-sandboxes 1"), server.client("small --max-memory 400M"));
    let busy = |answer: Answer, status, text| {
        answer.fails(status, text);
        assert!(answer.head.contains("retry-after: "));
    };
    let sandbox = few.create(json!({}));
    let (cat, mut stream) = sandbox.start(json!({"argv": ["cat"], "stdin": true}));
    busy(few.post("/v1/sandboxes", json!({})), 429, "1 sandboxes");
    busy(sandbox.post("/fork", json!({})), 429, "1 sandboxes");
    let first = small.create(json!({"memory_bytes": 200 << 20}));
    busy(small.post("/v1/sandboxes", json!({})), 429, "of memory in all");
    small.create(json!({"memory_bytes": 200 << 20}));
    let third = server.client("third");
    busy(third.post("/v1/sandboxes", json!({})), 503, "no room");
    first.delete("").ok();
    third.create(json!({}));

    let slow = server.client("slow --rate 1");
    let burst = Answer::of(&mut slow.curl("GET", "/v1/me?[1-200]"), None);
    assert!(
        burst.status == 200
            && burst.text().contains("429 Too Many")
            && burst.text().contains("retry-after: 1")
    );
    few.send("POST", "/v1/sandboxes", vec![b' '; (8 << 20) + 1]).fails(413, "8 MiB");
    few.post("/v1/sandboxes", json!({"metadata": {"k": "v".repeat(1 << 20)}}))
        .fails(413, "of metadata");
    few.send("POST", "/v1/sandboxes", format!("{{\"env\":{}", "[".repeat(100_000)))
        .fails(400, "bad JSON");
    sandbox.send("POST", &format!("{cat}/input"), "still here").ok();
    stream.expect("still here");
}

#[test]
fn an_answer_that_comes_before_its_requests_end_says_that_the_connection_closes() {
    let host = Host::new();
    let server = Server::start(&host, "");
    let client = server.client("a");
    let closes = |path| client.send("POST", path, "{}").head.contains("connection: close");
    assert_eq!([closes("/v1/sandboxes/missing/timeout"), closes("/v1/sandboxes")], [true, false]);
}
