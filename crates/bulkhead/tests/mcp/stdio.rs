//! `bulkhead mcp`, and other servers inside `bulkhead run`.

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Client, logged};
use crate::servers::packages;
use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Ran, Running, eventually};

#[test]
fn a_tool_that_is_not_granted_is_not_listed_and_is_refused_and_logged() {
    let host = Host::new();
    let lab = Lab(&host);
    let mut all = Client::stdio(&lab, "");
    assert_eq!(
        all.tools()[..5],
        ["run_code", "bash", "text_editor", "upload_file", "download_file"]
    );
    all.sh("touch granted").ok();
    assert!(all.call("absent", json!({})).0["failed"].as_str().unwrap().contains("no tool"));

    let server = lab.bulkhead("mcp --name box --cpus none --tool text_editor");
    let mut client = Client::starting(&lab, &server, "legacy");
    assert_eq!((&*all.version, &*client.version), ("2026-07-28", "2025-11-25"));
    assert_eq!(client.tools(), ["text_editor"]);
    client.sh("touch refused").fails("--tool bash");
    client.call("run_code", json!({"code": "open('refused', 'w')"})).fails("not granted");
    client.call("upload_file", json!({"path": "refused", "content": ""})).fails("--tool files");
    client.call("text_editor", json!({"command": "view", "path": "granted"})).ok();
    assert!(!lab.path("refused").exists());

    let allowed: Vec<_> =
        logged(&lab, "box", "tool").iter().map(|it| it["decision"]["allowed"].clone()).collect();
    assert_eq!(allowed, [false, false, false, true]);
    assert!(lab.ask("audit show box --denied").ok().contains("bash  touch refused"));
}

#[test]
fn the_sandbox_is_gone_however_the_server_ends() {
    each_lab(|lab| {
        let start = |flags: &str| {
            let mut server = Running::of(&mut lab.bulkhead(&format!("mcp --cpus none {flags}")));
            server.send(r#"{"jsonrpc": "2.0", "id": 1, "method": "ping"}"#);
            assert!(server.line().contains("result"));
            server
        };
        let is_clean = || lab.stored("sandboxes") + lab.stored("../tethers/1") == 0;

        let mut server = start("");
        assert_eq!(lab.stored("sandboxes"), 1);
        server.child.stdin.take();
        assert!(server.wait() == Some(0) && is_clean());
        for signal in [Signal::TERM, Signal::KILL] {
            start("").signal(signal);
            eventually("the sandbox is gone", is_clean);
        }

        // What a reboot leaves is removed by the next server, but not another sandbox of its name.
        lab.create("left", "--env BULKHEAD_MCP=a");
        lab.create("mine", "");
        lab.write("../state/tethers/1/a", "left");
        lab.write("../state/tethers/1/b", "mine");
        Ran::of(&mut lab.bulkhead("mcp --name mine")).refused("already");
        assert_eq!(lab.ask("ls -q").ok(), "mine");
    });
}

#[test]
fn changes_under_review_outlast_the_server() {
    let host = Host::new();
    let lab = Lab(&host);
    Client::stdio(&lab, "--name box --workspace-mode review").sh("echo new >file").ok();
    eventually("it has stopped", || lab.state("box") == "stopped");
    assert!(!lab.path("file").exists());
    lab.ask("apply box").ok();
    assert_eq!(lab.read("file"), "new\n");
}

#[test]
fn the_tools_work_on_gvisor() {
    let host = Host::new();
    let lab = Lab(&host);
    let tools = "--tool run_code --tool bash --tool text_editor --tool files";
    let server = lab.bulkhead(&format!("mcp --cpus none --tier gvisor {tools}"));
    let mut client = Client::starting(&lab, &server, "auto");
    assert!(client.sh("x=kept; uname -r; echo one >/tmp/file").ok().starts_with("4."), "gVisor's");
    let edit = json!({"command": "str_replace", "path": "/tmp/file", "old_str": "one", "new_str": "three"});
    client.call("text_editor", edit).ok();
    assert_eq!(
        client.call("run_code", json!({"code": "open('/tmp/file').read()"})).ok(),
        r"'three\n'"
    );
    client.cancel("bash", json!({"command": "echo yes >/tmp/started; sleep 999"}));
    assert_eq!(client.sh("echo $x").ok(), "kept");
}

#[test]
fn another_server_runs_inside_bulkhead_run() {
    let host = Host::new();
    let outside = host.write("../home/key", "planted");
    host.write("notes.txt", "shared");
    host.write(
        "server.py",
        "from mcp.server.mcpserver import MCPServer\nserver = MCPServer('files')\n\
         @server.tool()\ndef read(path: str) -> str:\n    return open(path).read()\nserver.run()",
    );
    let flags = format!("--workspace-mode ro {}", packages());
    let mut client = Client::starting(
        &host,
        &host.sandboxed(&flags, "exec python3 server.py 2>/dev/null"),
        "auto",
    );
    assert_eq!(client.tools(), ["read"]);
    assert_eq!(client.call("read", json!({"path": "notes.txt"})).ok(), "shared");
    client.call("read", json!({"path": outside})).fails("");
}
