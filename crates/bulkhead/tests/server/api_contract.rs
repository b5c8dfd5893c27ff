//! What later releases must keep: the OpenAPI document's word, and the stored state.

use serde_json::json;

use crate::rig::{Client, Server};
use crate::support::{Host, Ran, installed};

/// These would take the sandbox from under the other operations, so they come last.
const ENDING: &str = "^(remove_sandbox|pause_sandbox|set_timeout)$";

#[test]
fn schemathesis_finds_no_server_error_and_no_answer_outside_the_document() {
    let host = Host::new();
    let server = Server::start(&host, "--timeout 2s --allow *.test");
    let client = server.client("a --operator --max-sandboxes 12 --max-snapshots 4");
    let sandbox = client.create(json!({}));
    sandbox.sh("echo text >notes.txt");
    sandbox.post("/code", json!({"code": "1"})).streamed();
    let (pid, id) = (&sandbox.get("/commands").ok()["commands"][0]["pid"], sandbox.id());
    let examples = std::env::var("BULKHEAD_TEST_EXAMPLES").unwrap_or("5".into());
    let known = format!(
        "[parameters]\n\"path.id\" = '{id}'\n\"path.pid\" = {pid}\n\"path.context\" = 'python'\n"
    );
    host.write("schemathesis.toml", known);
    for choice in ["--exclude-operation-id-regex", "--include-operation-id-regex"] {
        let mut run = host.command(installed("test-venvs/server").join("bin/schemathesis"));
        run.args(["run", &format!("{}/v1/openapi.json", server.url), choice, ENDING]);
        run.args(["-H", &format!("Authorization: Bearer {}", client.key), "-n", &examples]);
        run.args(
            "--seed 1 --no-color --no-shrink --generation-database none --warnings off".split(' '),
        );
        run.args(
            "--phases examples,coverage,fuzzing --suppress-health-check all --request-timeout 120"
                .split(' '),
        );
        run.args([
            "--checks",
            "not_a_server_error,response_schema_conformance,content_type_conformance",
        ]);
        Ran::of(&mut run).ok();
    }
    let reached =
        |route: &str| server.log().iter().any(|it| it["route"] == route && it["status"] == 200);
    assert!(reached("/v1/sandboxes/{id}/files/stat") && reached("/v1/sandboxes/{id}/pause"));
}

/// `stored/server-v1` is what the first release wrote, as SQL. It is never rewritten.
#[test]
fn the_state_of_version_1_opens_and_a_later_one_is_refused() {
    const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/server-v1");
    let host = Host::new();
    let sql = |script: &str| {
        let run = "import sqlite3, sys; sqlite3.connect('../state/server/state.db').executescript(sys.argv[1])";
        Ran::of(host.command("/usr/bin/python3").args(["-c", run, script])).clean();
    };
    let read = |name: &str| std::fs::read_to_string(format!("{STORED}/{name}")).unwrap();
    let [key, id, snapshot] =
        ["key", "sandbox", "snapshot"].map(|name| read(name).trim().to_owned());
    let lab = crate::support::lab::Lab(&host);
    lab.create(&id, "--workspace-mode none");
    lab.sh(&id, "echo kept >~/file").clean();
    lab.ask(&format!("snapshot {id} {snapshot}")).clean();
    host.folder("../state/server");
    sql(&read("state.sql"));
    sql("PRAGMA user_version = 2");
    lab.ask("serve --listen 127.0.0.1:0").refused("is version 2");
    sql("PRAGMA user_version = 1");

    let server = Server::start(&host, "--allow *.test");
    let client = Client { url: server.url.clone(), key };
    let me = client.get("/v1/me").ok();
    assert_eq!((&me["tenant"], &me["quotas"]["sandboxes"]), (&json!("acme"), &json!(7)));
    assert_eq!(
        (&me["ceiling"]["allow"], &me["ceiling"]["secrets"]),
        (&json!(["a.test"]), &json!(["KEY"]))
    );
    assert_eq!(server.lab.json("token ls")["tokens"][1]["state"], "revoked");
    let listed = client.get("/v1/sandboxes").ok()["sandboxes"][0].clone();
    assert_eq!((&listed["state"], &listed["metadata"]), (&json!("paused"), &json!({"k": "v"})));
    let sandbox = client.at(&listed);
    sandbox.post("/resume", json!({})).ok();
    assert_eq!(sandbox.get("/contexts").ok()["contexts"][0]["folder"], "/tmp");
    sandbox.sh("rm ~/file");
    sandbox.post("/restore", json!({"name": "first"})).ok();
    assert_eq!(sandbox.sh("cat ~/file"), "kept");
    assert_eq!(client.get("/v1/usage?by=call").ok()["rows"][0]["sent_bytes"], 6);
}
