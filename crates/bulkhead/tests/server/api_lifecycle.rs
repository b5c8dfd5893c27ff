//! Sandboxes' lives, their usage, and the server's own.

use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::{Answer, Client, Server, curl, each_server};
use crate::support::lab::Lab;
use crate::support::{Host, Ran, Running, eventually};

#[test]
fn sandboxes_are_listed_in_pages_and_end_or_pause_when_their_time_is_up() {
    each_server("", |server| {
        let client = server.client("a");
        let all: Vec<_> =
            ["x", "y", "x"].map(|it| client.create(json!({"metadata": {"k": it}}))).into();
        let page = |query: &str| {
            let page = client.get(&format!("/v1/sandboxes?{query}")).ok();
            let ids = page["sandboxes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["id"].as_str().unwrap().into());
            (ids.collect::<Vec<String>>(), page["next"].clone())
        };
        let (first, next) = page("metadata=k%3Dx&limit=1");
        assert_eq!(first, [all[2].id()]);
        assert_eq!(
            page(&format!("metadata=k%3Dx&limit=1&after={next}")),
            (vec![all[0].id().into()], Value::Null)
        );

        let (_, mut stream) = all[0].start(json!({"argv": ["sleep", "999"]}));
        all[0].post("/timeout", json!({"timeout_ms": 1})).ok();
        assert_eq!(stream.end()["code"], "no_sandbox");
        eventually("it is gone", || all[0].get("").status == 404);
        // One that the operator removes is forgotten too.
        server.lab.ask(&format!("rm {}", all[1].id())).ok();
        all[1].post("/commands", json!({"command": "true"})).fails(404, "no_sandbox");
        all[2].delete("").ok();
        assert_eq!((page("").0.len(), server.lab.stored("sandboxes")), (0, 0));

        let sandbox = client.create(json!({"on_timeout": "pause"}));
        for round in 0..5 {
            sandbox.send("PUT", &format!("/files?path={round}"), round.to_string()).ok();
            match round {
                2 => _ = sandbox.post("/timeout", json!({"timeout_ms": 1})).ok(),
                _ => _ = sandbox.post("/pause", json!({})).ok(),
            }
            eventually("it is paused", || server.lab.state(sandbox.id()) == "paused");
            assert_eq!(page("state=paused").0, [sandbox.id()]);
            sandbox.post("/timeout", json!({"timeout_ms": 600_000})).ok();
            assert!(sandbox.post("/resume", json!({})).ok()["expires_ms"].is_i64());
        }
        assert_eq!(sandbox.sh("cat 0 1 2 3 4"), "01234");

        let waking = client.create(json!({"auto_resume": true}));
        waking.post("/pause", json!({})).ok();
        assert_eq!(waking.sh("echo awake"), "awake");
    });
}

#[test]
fn usage_adds_up_by_call_sandbox_and_tenant_and_outlasts_both_sandbox_and_server() {
    let host = Host::new();
    let mut server = Server::start(&host, "--memory 512M --price GB-Seconds=3");
    let (client, other, operator) =
        (server.client("a --max-cpu-time 1s"), server.client("b"), server.client("o --operator"));
    let (sandbox, idle) = (client.create(json!({})), other.create(json!({})));
    sandbox.sh("python3 -c 'import time\nwhile time.process_time() < 1.1: pass'");
    let used = sandbox.get("/usage").ok();
    let number = |of: &Value, name: &str| of[name].as_f64().unwrap();
    assert!((1.0..2.0).contains(&number(&used, "cpu_seconds")), "{used}");
    assert!((number(&used, "gb_seconds") - number(&used, "wall_seconds") / 2.0).abs() < 1e-6);
    assert!((number(&used, "cost") - number(&used, "gb_seconds") * 3.0).abs() < 1e-6);
    assert!(sandbox.get("/stats").ok()["cpu_ms"].as_u64() >= Some(1000));
    sandbox.post("/commands", json!({"command": "true"})).fails(429, "CPU time");

    // A paused sandbox uses nothing.
    idle.post("/pause", json!({})).ok();
    assert_eq!(idle.get("/usage").ok(), idle.get("/usage").ok());
    server.restart(Signal::KILL);
    assert!(number(&sandbox.get("/usage").ok(), "cpu_seconds") < 2.0);
    sandbox.delete("").ok();
    client.post("/v1/sandboxes", json!({})).fails(429, "CPU time");

    let rows =
        |client: &Client, by: &str| client.get(&format!("/v1/usage?by={by}")).ok()["rows"].clone();
    let (calls, tenants) = (rows(&client, "call"), rows(&client, "tenant"));
    assert_eq!(
        (&calls[0]["call"], &calls[0]["sandbox"]),
        (&json!("command"), &json!(sandbox.id()))
    );
    assert!(number(&calls[0], "cpu_seconds") >= 1.0 && number(&tenants[0], "cpu_seconds") >= 1.0);
    assert_eq!((rows(&other, "call"), &tenants[1]), (json!([]), &Value::Null));
    let csv = operator.get("/v1/usage?by=sandbox&format=csv").text();
    let lines: Vec<Vec<_>> = csv.lines().map(|it| it.split(',').collect()).collect();
    assert!(lines.len() == 3 && lines.iter().all(|it| it.len() == 11), "{csv}");

    other.get("/metrics").fails(403, "--operator");
    let metrics = operator.get("/metrics").text();
    assert!(metrics.contains(r#"bulkhead_sandboxes{tenant="b",state="paused"} 1"#), "{metrics}");
    assert!(metrics.contains(r#"bulkhead_calls_total{route="/v1/sandboxes",status="429"} 1"#));
    let is_logged =
        |it: &Value| it["route"] == "/v1/sandboxes" && it["status"] == 429 && it["token"] == "a";
    eventually("the call is logged", || server.log().iter().any(is_logged));
    assert!(!host.read("../server.log").contains(&client.key));
}

#[test]
fn it_speaks_tls_and_refuses_settings_that_would_join_tenants() {
    let host = Host::new();
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
                -addext subjectAltName=IP:127.0.0.1";
    host.outside(&format!("{make} -keyout key -out cert && {make} -keyout other -out /dev/null"))
        .ok();
    for (flags, problem) in [
        ("--tls-cert cert --tls-key other", "that key"),
        ("--tls-cert cert --tls-key none", "cannot read a PEM key"),
        ("--workspace .", "no workspace"),
        ("--mount .:/data:rw", "every tenant"),
        ("--volume cache:/data", "every tenant"),
        ("--publish 8000", "published port"),
        ("--price hour=1", "not wall_second"),
    ] {
        Ran::of(&mut host.bulkhead(&format!("serve --listen 127.0.0.1:0 {flags}")))
            .refused(problem);
    }
    host.write("shared/file", "for all");
    let server = Server::start(&host, "--tls-cert cert --tls-key key --mount shared:/data");
    server.lab.ask("serve --listen 127.0.0.1:0").refused("another server");
    let client = server.client("a");
    for version in ["--http1.1", "--http2"] {
        let call = |client: &Client, method, path| {
            Answer::of(
                client.curl(method, path).arg(version).arg("--cacert").arg(host.path("cert")),
                None,
            )
        };
        let sandbox = client.at(&call(&client, "POST", "/v1/sandboxes").ok());
        assert_eq!(call(&sandbox, "GET", "/files?path=/data/file").text(), "for all");
    }
    assert_eq!(
        Answer::of(curl().arg(format!("http://{}/health", server.address())), None).status,
        0
    );
}

#[test]
fn an_ephemeral_server_leaves_nothing_even_after_a_kill() {
    let host = Host::new();
    let lab = Lab(&host);
    let start = || {
        let mut server = Running::of(&mut host.bulkhead("serve --ephemeral --cpus none"));
        let told: Value = serde_json::from_str(&server.line()).unwrap();
        let [url, key] = ["url", "token"].map(|it| told[it].as_str().unwrap().to_owned());
        Client { url, key }.create(json!({})).post("/snapshots", json!({})).ok();
        server
    };
    let (mut killed, mut living) = (start(), start());
    killed.signal(Signal::KILL);
    killed.wait();
    let mut next = start();
    assert_eq!((lab.stored("sandboxes"), lab.stored("snapshots")), (2, 2));
    next.signal(Signal::INT);
    living.child.stdin.take().unwrap().flush().unwrap();
    assert_eq!((next.wait(), living.wait()), (Some(0), Some(0)));
    assert_eq!((lab.stored("sandboxes"), lab.stored("snapshots")), (0, 0));
}
