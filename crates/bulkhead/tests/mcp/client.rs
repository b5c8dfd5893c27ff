//! The official Python client, as `client.py` drives it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Host, Ran, Running, eventually, installed, tier};

pub struct Client {
    running: Running,
    pub version: String,
}

/// A tool's result.
#[derive(Debug)]
pub struct Said(pub Value);

impl Client {
    /// `bulkhead mcp FLAGS`, with no CPU quota.
    pub fn stdio(host: &Host, flags: &str) -> Self {
        let words = format!("mcp --cpus none {} {flags}", tier::flags(&tier::CHOSEN));
        Self::starting(host, &host.bulkhead(&words), "auto")
    }

    /// The client itself runs as the user of the tests, who can read its packages.
    pub fn starting(host: &Host, server: &Command, mode: &str) -> Self {
        let user = host.user.map(|id| format!("setpriv --reuid {id} --regid {id} --clear-groups"));
        let own = [server.get_program()].into_iter().chain(server.get_args());
        let before = user.iter().flat_map(|words| words.split(' '));
        let words: Vec<_> = before.chain(own.map(|word| word.to_str().unwrap())).collect();
        let env = server
            .get_envs()
            .map(|(name, value)| (name.to_str(), value.and_then(|it| it.to_str())));
        let env: BTreeMap<_, _> = env.filter_map(|(name, value)| name.zip(value)).collect();
        Self::of(
            &json!({"command": words[0], "args": words[1..], "env": env, "cwd": host.project}),
            mode,
        )
    }

    /// `mode` is `legacy` for the handshake, or `auto` to try the newest protocol first.
    pub fn of(server: &Value, mode: &str) -> Self {
        let mut command = Command::new(installed("test-venv").join("bin/python"));
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mcp/client.py"));
        let mut running = Running::of(command.args([&server.to_string(), mode]));
        let version = serde_json::from_str(&running.line()).expect("the client did not connect");
        Self { running, version }
    }

    #[track_caller]
    fn ask(&mut self, request: &Value) -> Value {
        self.running.send(&request.to_string());
        serde_json::from_str(&self.running.line()).expect("the client has failed")
    }

    pub fn tools(&mut self) -> Vec<String> {
        let listed = self.ask(&json!(["list"]));
        let names = listed["tools"].as_array().unwrap().iter();
        names.map(|tool| tool["name"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    pub fn call(&mut self, tool: &str, input: Value) -> Said {
        Said(self.ask(&json!(["call", tool, input])))
    }

    #[track_caller]
    pub fn sh(&mut self, command: &str) -> Said {
        self.call("bash", json!({"command": command}))
    }

    /// Starts a call, and cancels it once it has made the file `/tmp/started`.
    #[track_caller]
    pub fn cancel(&mut self, tool: &str, input: Value) {
        self.call("upload_file", json!({"path": "/tmp/started", "content": ""})).ok();
        self.ask(&json!(["start", tool, input]));
        let view = json!({"command": "view", "path": "/tmp/started"});
        eventually("the call runs", || self.call("text_editor", view.clone()).ok().contains("yes"));
        assert_eq!(self.ask(&json!(["cancel"])), true);
    }

    /// Leaves without a word, as a client that has crashed.
    pub fn kill(mut self) {
        self.running.child.kill().unwrap();
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.running.child.stdin.take();
        _ = self.running.child.wait();
    }
}

impl Said {
    fn text(&self) -> &str {
        self.0["content"][0]["text"].as_str().unwrap_or_default().trim_end()
    }

    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.0["isError"], false, "{}", self.0);
        self.text()
    }

    #[track_caller]
    pub fn fails(&self, text: &str) {
        assert!(self.0["isError"] == true && self.text().contains(text), "no {text:?}: {}", self.0);
    }
}

/// The records of one kind in a sandbox's audit log.
pub fn logged(host: &Host, name: &str, kind: &str) -> Vec<Value> {
    let ran = Ran::of(&mut host.bulkhead(&format!("audit show {name} --json --kind {kind}")));
    ran.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
