//! `/mcp` on a server.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::client::{Client, logged};
use crate::rig::{self, Answer, Server};
use crate::support::{Host, eventually};

const LIST: &str = r#"{"jsonrpc": "2.0", "id": 2, "method": "tools/list"}"#;
const INITIALIZE: &str = r#"{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params":
    {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}}"#;

fn connect(api: &rig::Client, query: &str) -> Client {
    Client::of(&json!({"url": format!("{}/mcp{query}", api.url), "token": api.key}), "auto")
}

fn sandboxes(api: &rig::Client) -> Vec<Value> {
    api.get("/v1/sandboxes").ok()["sandboxes"].as_array().unwrap().clone()
}

fn post(api: &rig::Client, path: &str, header: &str, body: &str) -> Answer {
    let mut curl = api.curl("POST", path);
    curl.args(["-H", "Content-Type: application/json", "-H", header]);
    Answer::of(
        curl.args(["-H", "Accept: application/json, text/event-stream"]),
        Some(body.as_bytes()),
    )
}

#[test]
fn a_session_has_a_sandbox_of_its_own_until_it_ends() {
    let host = Host::new();
    let mut server = Server::start(&host, "");
    let api = server.client("one");
    let (mut first, mut second) = (connect(&api, ""), connect(&api, ""));
    assert!(first.tools().contains(&"bash".into()) && sandboxes(&api).is_empty());
    assert_eq!(first.sh("x=kept; touch ~/mine; pwd").ok(), "/home/user");
    second.sh("ls ~/mine").fails("No such file");
    first.cancel("bash", json!({"command": "echo yes >/tmp/started; sleep 999"}));
    assert_eq!(first.sh("echo $x").ok(), "kept");
    assert_eq!(first.call("run_code", json!({"code": "6 * 7"})).ok(), "42");
    assert_eq!(sandboxes(&api).len(), 2);
    drop(first);
    eventually("its sandbox is gone", || sandboxes(&api).len() == 1);

    api.at(&sandboxes(&api)[0]).delete("").ok();
    second.sh("true").fails("was removed");
    second.sh("true").ok();
    assert_eq!(server.restart(Signal::TERM), Some(0));
    let lease =
        |it: &Value| it["expires_ms"].as_i64().unwrap() - it["created_ms"].as_i64().unwrap();
    assert!(sandboxes(&api).iter().all(|it| lease(it) < 900_000));
    second.kill();
}

#[test]
fn the_sandbox_of_an_abandoned_or_revoked_session_ends() {
    let host = Host::new();
    let server = Server::start(&host, "--mcp-idle 10s");
    let (watcher, api, doomed) =
        (server.client("op --operator"), server.client("one"), server.client("two"));
    let [mut staying, mut leaving, mut revoked] = [&api, &api, &doomed].map(|it| connect(it, ""));
    staying.sh("x=kept").ok();
    leaving.sh("true").ok();
    revoked.sh("true").ok();
    assert_eq!(sandboxes(&watcher).len(), 3);
    server.lab.ask("token revoke two").ok();
    eventually("the revoked token's sandbox is gone", || sandboxes(&watcher).len() == 2);
    [leaving, revoked].into_iter().for_each(Client::kill);
    eventually("the abandoned sandbox is gone", || sandboxes(&watcher).len() == 1);
    assert_eq!(staying.sh("echo $x").ok(), "kept");
}

#[test]
fn a_session_is_its_tokens_and_a_named_sandbox_its_tenants() {
    let host = Host::new();
    let server = Server::start(&host, "");
    let (owner, stranger) = (server.client("a --tenant acme"), server.client("b --tenant other"));
    let reader = server.client("c --tenant acme --tool text_editor");

    let nobody = rig::Client { key: "wrong".into(), ..owner.clone() };
    post(&nobody, "/mcp", "", INITIALIZE).fails(401, "token");
    post(&owner, "/mcp", "Origin: https://a.test", INITIALIZE).fails(403, "");
    let opened = post(&owner, "/mcp", "", INITIALIZE);
    let session = opened.head.lines().find(|line| line.starts_with("mcp-session-id")).unwrap();
    post(&reader, "/mcp", session, LIST).fails(404, "");
    assert!(post(&owner, "/mcp", session, LIST).text().contains("text_editor"));

    let sandbox = owner.create(json!({}));
    let query = format!("?sandbox={}", sandbox.id());
    post(&stranger, &format!("/mcp{query}"), "", INITIALIZE).fails(404, "no such sandbox");
    let mut client = connect(&owner, &query);
    assert_eq!(client.version, "2026-07-28");
    client.sh("x=kept; echo shared >~/file").ok();
    client.cancel("bash", json!({"command": "echo yes >/tmp/started; sleep 999"}));
    assert_eq!(client.sh("echo $x").ok(), "kept");
    drop(client);
    assert_eq!(sandbox.sh("cat ~/file"), "shared");

    let mut client = connect(&reader, &query);
    assert_eq!(client.tools(), ["text_editor"]);
    client.call("text_editor", json!({"command": "view", "path": "file"})).ok();
    client.sh("true").fails("not granted");
    assert!(
        logged(&host, sandbox.id(), "tool").iter().any(|it| it["decision"]["allowed"] == false)
    );
}

#[test]
fn a_servers_sandbox_has_sub_agents_if_its_token_may_grant_them() {
    let host = Host::new();
    let server = Server::start(&host, "--tier native --tool bash --tool subagents");
    let call = "echo in | bulkhead run -- cat";
    assert_eq!(server.client("all").create(json!({})).sh(call), "in");
    let plain = server.client("plain --tool bash").create(json!({}));
    assert_eq!(plain.sh("ls /.bulkhead | grep -c sock; :"), "0");
}
