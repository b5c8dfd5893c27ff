//! A server on loopback, and curl as its client.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::lab::Lab;
use crate::support::{Host, Running, each_caller, tier};

/// A running server. Its sandboxes are removed when it is dropped.
pub struct Server<'a> {
    /// Before `lab`, so that it ends first.
    pub process: Running,
    pub lab: Lab<'a>,
    pub url: String,
    flags: String,
}

/// Runs `test` against a server with these flags, as each caller. It has no CPU quota.
pub fn each_server(flags: &str, test: impl Fn(&mut Server)) {
    each_caller(|host| test(&mut Server::start(host, flags)));
}

impl<'a> Server<'a> {
    pub fn start(host: &'a Host, flags: &str) -> Self {
        let flags = format!("--cpus none {} {flags}", tier::flags(&tier::CHOSEN));
        let (process, url) = Self::listen(host, "127.0.0.1:0", &flags);
        Self { process, lab: Lab(host), url, flags }
    }

    fn listen(host: &Host, address: &str, flags: &str) -> (Running, String) {
        let log = File::options().append(true).create(true).open(host.path("../server.log"));
        let mut serve = host.bulkhead(&format!("serve --listen {address} {flags}"));
        let mut process = Running::of(serve.stderr(log.unwrap()));
        let url = process.line().strip_prefix("listening on ").map(String::from);
        (process, url.unwrap_or_else(|| panic!("{}", host.read("../server.log"))))
    }

    /// Ends it with `signal`, and starts another at the same address. Returns its status.
    pub fn restart(&mut self, signal: Signal) -> Option<i32> {
        self.process.signal(signal);
        let status = self.process.wait();
        (self.process, self.url) = Self::listen(self.lab.0, self.address(), &self.flags);
        status
    }

    /// `ADDR:PORT`.
    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    /// A client with a new token. `words` follow `bulkhead token create`.
    pub fn client(&self, words: &str) -> Client {
        let key = self.lab.ask(&format!("token create {words}")).clean().into();
        Client { url: self.url.clone(), key }
    }

    /// The lines of its log so far.
    pub fn log(&self) -> Vec<Value> {
        self.lab.read("../server.log").lines().flat_map(serde_json::from_str).collect()
    }
}

#[derive(Clone)]
pub struct Client {
    /// What each path is added to.
    pub url: String,
    pub key: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: Vec<u8>,
}

/// A command's or a cell's stream, put together.
#[derive(Debug)]
pub struct Streamed {
    pub stdout: String,
    pub stderr: String,
    pub last: Value,
}

pub fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.env_clear().args(["-sN", "--max-time", "300", "--path-as-is", "-H", "Expect:"]);
    curl
}

impl Answer {
    pub fn of(curl: &mut Command, body: Option<&[u8]>) -> Self {
        curl.arg("-i").args(body.iter().flat_map(|_| ["--data-binary", "@-"]));
        let mut child = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(body.unwrap_or_default()).unwrap();
        let all = child.wait_with_output().unwrap().stdout;
        let end = all.windows(4).position(|it| it == b"\r\n\r\n").map_or(all.len(), |at| at + 4);
        let head = String::from_utf8_lossy(&all[..end]).to_lowercase();
        let status = head.split(' ').nth(1).map_or(0, |it| it.parse().unwrap());
        Self { status, head, body: all[end..].into() }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Its JSON, if it succeeded.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{} {}", self.status, self.text());
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn fails(&self, status: u16, text: &str) {
        let body = self.text();
        assert!(self.status == status && body.contains(text), "{} {body}", self.status);
    }

    #[track_caller]
    pub fn streamed(&self) -> Streamed {
        self.ok();
        let lines: Vec<Value> = self.text().lines().flat_map(serde_json::from_str).collect();
        let all = |kind| lines.iter().filter(|it| it["type"] == kind).map(data).collect();
        Streamed {
            stdout: all("stdout"),
            stderr: all("stderr"),
            last: lines[lines.len() - 1].clone(),
        }
    }
}

/// The text in a line of a stream.
pub fn data(line: &Value) -> String {
    let bytes = BASE64_STANDARD.decode(line["data"].as_str().unwrap_or_default()).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

/// A stream that is still open.
pub struct Stream(Running);

impl Stream {
    /// The next line but for pings. `null` at the end.
    pub fn next(&mut self) -> Value {
        let line: Value = serde_json::from_str(&self.0.line()).unwrap_or_default();
        if line["type"] == "ping" { self.next() } else { line }
    }

    /// Reads until its output has had `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let mut seen = String::new();
        while !seen.contains(text) {
            let line = self.next();
            assert!(
                line["data"].is_string() || line["pid"].is_u64(),
                "no {text:?} in {seen:?}, then {line}"
            );
            seen += &data(&line);
        }
    }

    /// Waits for its end, and says whether the server broke it off.
    pub fn is_cut(&mut self) -> bool {
        matches!(self.0.wait(), Some(18 | 56))
    }

    /// Its last line.
    pub fn end(&mut self) -> Value {
        std::iter::from_fn(|| Some(self.next()).filter(|it| !it.is_null()))
            .last()
            .unwrap_or_default()
    }
}

impl Client {
    pub fn curl(&self, method: &str, path: &str) -> Command {
        let mut curl = curl();
        curl.args(["-X", method, "-H", &format!("Authorization: Bearer {}", self.key)]);
        curl.arg(format!("{}{path}", self.url));
        curl
    }

    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Answer {
        Answer::of(&mut self.curl(method, path), Some(body.as_ref()))
    }

    pub fn get(&self, path: &str) -> Answer {
        Answer::of(&mut self.curl("GET", path), None)
    }

    pub fn delete(&self, path: &str) -> Answer {
        Answer::of(&mut self.curl("DELETE", path), None)
    }

    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, body.to_string())
    }

    /// A client whose paths start at a new sandbox's.
    #[track_caller]
    pub fn create(&self, wish: Value) -> Self {
        self.at(&self.post("/v1/sandboxes", wish).ok())
    }

    /// The same for the sandbox that an answer describes.
    pub fn at(&self, sandbox: &Value) -> Self {
        let server = self.url.split("/v1/").next().unwrap();
        let url = format!("{server}/v1/sandboxes/{}", sandbox["id"].as_str().unwrap());
        Self { url, key: self.key.clone() }
    }

    /// The same paths with another's token.
    pub fn by(&self, other: &Self) -> Self {
        Self { url: self.url.clone(), key: other.key.clone() }
    }

    pub fn id(&self) -> &str {
        self.url.rsplit('/').next().unwrap()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ran = self.post("/commands", json!({"command": script})).streamed();
        assert_eq!(ran.last["code"], 0, "{ran:?}");
        ran.stdout.trim_end().into()
    }

    /// Starts a command, and returns the path that it can be reached at.
    pub fn start(&self, command: Value) -> (String, Stream) {
        let mut stream = self.stream("/commands", Some(command));
        (format!("/commands/{}", stream.next()["pid"].as_u64().unwrap()), stream)
    }

    pub fn stream(&self, path: &str, body: Option<Value>) -> Stream {
        let mut curl = self.curl(if body.is_some() { "POST" } else { "GET" }, path);
        Stream(Running::of(curl.args(body.iter().flat_map(|it| ["-d".into(), it.to_string()]))))
    }
}
