//! Starts the servers in `mock/`, and reads what they saw.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;
use serde_json::Value;

use crate::support::{Host, Ran, Running, installed};

/// The made-up credential that the servers want.
pub const VALUE: &str = "sk-ant-api03-madeUpForTests-0123456789_zyxwvutsrq";

pub struct Mock {
    /// Owns the folder, which every caller can read.
    home: Host,
    ports: Value,
    running: Vec<Running>,
}

/// Runs a Bash script on a host of its own: a network namespace in which the web server is at
/// `$port`, and is the answer of the only name server.
pub fn with_name_server(host: &Host, script: &str) -> Ran {
    host.write("../resolv.conf", "nameserver 127.0.0.1\n");
    let script = format!(
        r#"set -e; ip link set lo up; mount --bind ../resolv.conf /etc/resolv.conf
        coproc {{ VALUE=x exec {python} -B {mock} .. web dns; }}
        read -r ports <&${{COPROC[0]}}; port=$(echo "$ports" | grep -oP '"http": \K\d+')
        {script}; exit"#,
        python = installed("test-venv").join("bin/python").display(),
        mock = source("mock").display(),
    );
    let options = if geteuid().is_root() { "-nm" } else { "-nmc --keep-caps" };
    Ran::of(host.command("unshare").args(options.split(' ')).args(["bash", "-c", &script]))
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/network").join(name)
}

impl Mock {
    /// The web servers alone.
    pub fn new() -> Self {
        Self::of("web", VALUE)
    }

    pub fn of(servers: &str, value: &str) -> Self {
        let home = Host::new();
        let mut command = home.command(installed("test-venv").join("bin/python"));
        command
            .args(["-B", "-Wignore"])
            .arg(source("mock"))
            .arg(&home.project)
            .args(servers.split(' '));
        let mut running = Running::of(command.env("VALUE", value));
        let ports = serde_json::from_str(&running.line()).expect("the mock did not start");
        Self { home, ports, running: vec![running] }
    }

    /// Adds the server `http2`.
    pub fn with_http2(mut self) -> Self {
        let mut command = Command::new("node");
        let mut node = Running::of(command.arg(source("mock/http2.js")).arg(&self.home.project));
        self.ports["http2"] = node.line().parse().expect("node did not start");
        self.running.push(node);
        self
    }

    pub fn file(&self, name: &str) -> String {
        self.home.path(name).display().to_string()
    }

    pub fn port(&self, server: &str) -> u64 {
        self.ports[server].as_u64().unwrap()
    }

    /// The flag that leads `HOST:PORT` to one of the servers.
    pub fn pin(&self, destination: &str, server: &str) -> String {
        format!("--resolve {destination}=127.0.0.1:{}", self.port(server))
    }

    pub fn ca(&self) -> String {
        format!("--ca {}", self.file("ca.pem"))
    }

    /// `flags`, after those that lead `a.test` and `b.test` to the web servers. They grant nothing.
    pub fn and(&self, flags: &str) -> String {
        let pins = ["a.test", "b.test"].map(|name| {
            let https = self.pin(&format!("{name}:443"), "https");
            format!("{https} {}", self.pin(&format!("{name}:80"), "http"))
        });
        format!("{} {} {flags}", self.ca(), pins.join(" "))
    }

    /// Takes the requests that have arrived since the last call.
    pub fn seen(&self) -> Vec<Value> {
        let log = self.home.read("seen.jsonl");
        fs::write(self.file("seen.jsonl"), "").unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The same, as `GET /path` with commas between.
    pub fn lines(&self) -> String {
        self.each(|request| &request["line"])
    }

    /// The same, as the values of one header.
    pub fn header(&self, name: &str) -> String {
        self.each(|request| &request["headers"][name])
    }

    fn each(&self, part: impl Fn(&Value) -> &Value) -> String {
        let seen = self.seen();
        seen.iter().map(|it| part(it).as_str().unwrap_or("-")).collect::<Vec<_>>().join(", ")
    }

    /// Makes a repository with one commit, `first`.
    pub fn repository(&self, name: &str) {
        let commit = "git -c user.name=me -c user.email=me@a.test commit -q --allow-empty -m first";
        let make =
            format!("git init -q -b main w && (cd w && {commit}) && git clone -q --bare w {name}");
        self.home.outside(&format!("{make} && rm -r w")).ok();
    }

    /// The subject of a repository's last commit.
    pub fn last_commit(&self, name: &str) -> String {
        self.home.outside(&format!("git -C {name} log -1 --format=%s")).ok().into()
    }
}

/// Runs a script in a sandbox whose caller has [`VALUE`] in `$KEY`.
pub fn with_key(host: &Host, flags: &str, script: &str) -> Ran {
    Ran::of(host.sandboxed(flags, script).env("KEY", VALUE))
}

/// Writes a policy outside the project, and returns the flag for it.
pub fn policy(host: &Host, text: &str) -> String {
    format!("--policy {}", host.write("../policy.toml", text).display())
}

/// The flags that give `python3` inside the tests' PyPI packages.
pub fn packages() -> String {
    let versions = fs::read_dir(installed("test-venv/lib")).unwrap();
    let folder = versions.flatten().next().unwrap().path().join("site-packages");
    format!(
        "--memory 1G --mount {}:/packages --env PYTHONPATH=/packages --env PYTHONWARNINGS=ignore",
        folder.display()
    )
}

/// A port that was free just now.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Runs each line that it is sent as a command, and answers with one line.
pub const SHELL: &str = r#"while read -r line; do echo $(eval "$line" 2>&1 </dev/null); done"#;

pub fn ask(shell: &mut Running, command: &str) -> String {
    shell.send(command);
    shell.line()
}

/// The most memory that a process has held, in bytes.
pub fn peak_memory(running: &Running) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
}

/// Has each of the usual clients fetch `https://a.test/` with verification on, and no setting.
pub fn every_client_gets_its_answer(host: &Host, mock: &Mock, flags: &str) {
    host.write(
        "Get.java",
        r#"import java.net.http.*;
        class Get { public static void main(String[] all) throws Exception {
            var request = HttpRequest.newBuilder(java.net.URI.create("https://a.test/")).build();
            var text = HttpResponse.BodyHandlers.ofString();
            System.out.print(HttpClient.newHttpClient().send(request, text).body());
        } }"#,
    );
    let flags = mock.and(&format!("--profile dev {flags}"));
    for client in [
        "env | grep -i proxy; curl -sS https://a.test/",
        r#"python3 -c 'from urllib.request import *; print(urlopen("https://a.test/").read().decode())'"#,
        r#"node -e 'fetch("https://a.test/").then(r => r.text()).then(console.log)'"#,
        "java Get.java",
        "git clone -q https://a.test/git/open.git /tmp/c && git -C /tmp/c log --format=tformat:hello",
    ] {
        assert_eq!(host.run(&flags, client).clean(), "hello", "{client}");
    }
}
