//! The test's two sites, and browsers that can reach them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::lab::Lab;
use crate::support::{Host, Ran, Running, installed, tier};

pub const ENGINES: [&str; 2] = ["chromium", "firefox"];

/// `https://a.test` has the pages in `site`. `*.b.test` notes what reaches it.
pub struct Web {
    _server: Running,
    pub home: Host,
    pub first: u16,
    pub second: u16,
    pub turn: u16,
    pub stun: u16,
}

impl Web {
    pub fn new() -> Self {
        let home = Host::new();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/site/server.js");
        let mut server = Running::of(Command::new("node").arg(script).arg(&home.project));
        let ports: Vec<u16> = server.line().split(' ').map(|it| it.parse().unwrap()).collect();
        let [first, second, turn, stun] = ports[..] else { panic!("{ports:?}") };
        Self { _server: server, home, first, second, turn, stun }
    }

    /// Flags that lead to the first site, and allow nothing.
    pub fn known(&self) -> String {
        let (ca, tier) = (self.home.path("ca.pem"), tier::flags(&tier::CHOSEN));
        let pin = format!("a.test:443=127.0.0.1:{}", self.first);
        format!("--cpus none {tier} --ca {} --resolve {pin}", ca.display())
    }

    pub fn flags(&self) -> String {
        format!("{} --allow a.test", self.known())
    }

    /// The flag that leads a name under `b.test` to the second site.
    pub fn pin(&self, name: &str) -> String {
        format!(" --resolve {name}.b.test:443=127.0.0.1:{}", self.second)
    }

    /// What has reached the `first` site or the `second`.
    pub fn reached(&self, site: &str) -> BTreeSet<String> {
        fs::read_to_string(self.home.path(site))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// `bulkhead browser text` on a path of the first site.
    pub fn text(&self, lab: &Lab, flags: &str, path: &str) -> Ran {
        let mut command = lab.bulkhead(&format!("browser text {} {flags}", self.flags()));
        Ran::of(command.arg(format!("https://a.test{path}")))
    }

    /// `bulkhead browser start`. It would hang here if the browser kept the output open.
    #[track_caller]
    pub fn start(&self, lab: &Lab, name: &str, flags: &str) -> String {
        lab.ask(&format!("browser start --name {name} {} {flags}", self.flags())).clean().into()
    }
}

/// Runs a script on the host in Node, where `url` is the browser's address.
pub fn client(url: &str, script: &str) -> Ran {
    let program = format!(
        "const url = process.argv[1], fs = require('fs'), assert = require('assert');
        const refusal = (promise) => promise.then(() => 'not refused', (error) => error.message);
        setTimeout(() => assert.fail('the script hangs'), 300000);
        (async () => {{ {script} }})().then(() => process.exit())"
    );
    // Playwright refuses Debian's Node.
    let mut node = Command::new(installed("test-conda/bin/node"));
    Ran::of(node.env("NODE_PATH", installed("test-node/node_modules")).args(["-e", &program, url]))
}

/// The same with Puppeteer's `browser`, and its first `page`.
pub fn puppeteer(engine: &str, url: &str, script: &str) -> Ran {
    let protocol = if engine == "chromium" { "cdp" } else { "webDriverBiDi" };
    let start = format!(
        "const options = {{ browserWSEndpoint: url, protocol: '{protocol}', defaultViewport: null }};
        const browser = await require('puppeteer-core').connect(options), [page] = await browser.pages();
        page.setDefaultTimeout(60000);"
    );
    client(url, &(start + script))
}

/// The events of one kind in a sandbox's audit log that were allowed, or that were not.
pub fn events(lab: &Lab, name: &str, kind: &str, allowed: bool) -> Vec<Value> {
    let log = lab.ask(&format!("audit show {name} --json"));
    let all = log.ok().lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|it| (kind.is_empty() || it["kind"] == kind) && it["decision"]["allowed"] == allowed)
        .collect()
}
