//! Servers as local processes, each with its own state and with the rights that the chart gives.

use std::fs::File;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Link, Release, Store};
use crate::server::{Answer, Client};
use crate::support::lab::Lab;
use crate::support::{Host, Ran, Running, eventually};

/// Without these, a pod that has no cgroup, such as a stranger's, is not ready.
pub const NO_CGROUP: &str = "--memory none --cpu-weight none --pids none";

pub struct Fleet<'a> {
    /// First, so that they end before what they stand on.
    pub pods: Vec<Pod>,
    pub store: Option<Store<'a>>,
    pub release: Release<'a>,
    /// An operator's.
    key: String,
}

/// One server. Its sandboxes are removed when it is dropped.
pub struct Pod {
    pub name: String,
    pub url: String,
    pub process: Option<Running>,
    /// Its volume.
    pub host: Host,
    pub link: Link,
    pub flags: String,
    pub variables: Vec<(&'static str, String)>,
}

impl<'a> Fleet<'a> {
    /// Three pods with these flags, and with no store.
    pub fn start(flags: &str) -> Self {
        Self::of(Cluster::shared(), None, flags, &[None; 3])
    }

    /// A pod for each of `users`, called `fleet-0` and so on. `None` is who runs the tests.
    pub fn of(
        cluster: &'a Cluster,
        store: Option<Store<'a>>,
        flags: &str,
        users: &[Option<u32>],
    ) -> Self {
        let release = cluster.install("fleet");
        let mut this = Self { pods: Vec::new(), store, release, key: String::new() };
        users.iter().for_each(|user| _ = this.add(Host::of(*user), flags));
        this.pods.iter_mut().for_each(Pod::spawn);
        this.key = this.pods[0].ask("token create operator --operator").ok().into();
        this.settle();
        this
    }

    /// One more pod, which is not started yet.
    pub fn add(&mut self, host: Host, flags: &str) -> &mut Pod {
        let store = self.store.as_ref();
        let url = store.map(|it| format!("--store {}", it.url)).unwrap_or_default();
        self.pods.push_mut(Pod {
            name: format!("fleet-{}", self.pods.len()),
            url: String::new(),
            process: None,
            link: self.release.connect(),
            flags: format!("--cpus none {url} {flags}"),
            variables: store.into_iter().flat_map(Store::variables).collect(),
            host,
        })
    }

    /// Waits until every pod that runs sees each of the others as ready.
    #[track_caller]
    pub fn settle(&self) {
        let running = || (0..self.pods.len()).filter(|at| self.pods[*at].process.is_some());
        for (seer, seen) in running().flat_map(|seer| running().map(move |seen| (seer, seen))) {
            self.until(seer, seen, "ready");
        }
    }

    /// Waits until the pod `seer` gives this state for the pod `seen`. `gone` is for no Lease.
    #[track_caller]
    pub fn until(&self, seer: usize, seen: usize, state: &str) {
        let what = format!("pod {seer} sees pod {seen} as {state}");
        soon(&what, || self.seen(seer, seen)["state"] == state);
    }

    /// What `/v1/pods` of the pod `seer` says of the pod `seen`.
    pub fn seen(&self, seer: usize, seen: usize) -> Value {
        let all = self.operator(seer).get("/v1/pods").body;
        let all: Value = serde_json::from_slice(&all).unwrap_or_default();
        let Some(all) = all["pods"].as_array() else { return Value::Null };
        let found = all.iter().find(|it| it["name"] == self.pods[seen].name);
        found.cloned().unwrap_or(json!({"state": "gone"}))
    }

    /// An operator that calls the pod `at`.
    pub fn operator(&self, at: usize) -> Client {
        Client { url: self.pods[at].url.clone(), key: self.key.clone() }
    }

    /// A client of the first pod, with a new token. `words` follow `bulkhead token create`.
    #[track_caller]
    pub fn client(&self, words: &str) -> Client {
        let key = self.pods[0].ask(&format!("token create {words}")).ok().into();
        let client = Client { url: self.pods[0].url.clone(), key };
        for pod in self.pods.iter().filter(|it| it.process.is_some()) {
            soon("it knows the token", || pod.carries(&client).get("/v1/me").status == 200);
        }
        client
    }

    /// The same client, or the same sandbox, through the pod `at`.
    pub fn via(&self, at: usize, client: &Client) -> Client {
        self.pods[at].carries(client)
    }

    /// Makes sandboxes until one is on the pod `at`, and removes the others.
    #[track_caller]
    pub fn create_on(&self, at: usize, client: &Client, wish: Value) -> Client {
        for attempt in 0..200 {
            let mut curl = client.curl("POST", "/v1/sandboxes");
            curl.args(["-H", &format!("Idempotency-Key: {attempt}")]);
            let made = Answer::of(&mut curl, Some(wish.to_string().as_bytes())).ok();
            if made["pod"] == self.pods[at].name {
                return client.at(&made);
            }
            client.at(&made).delete("").ok();
        }
        panic!("pod {at} takes no sandbox");
    }
}

impl Pod {
    /// `bulkhead` with these words, in this pod's environment.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.host.bulkhead(words);
        command.env("KUBECONFIG", &self.link.kubeconfig).envs(self.variables.clone());
        command.env("BULKHEAD_FLEET", "fleet").env("BULKHEAD_POD", &self.name);
        command
    }

    /// What `kubectl exec POD -- bulkhead WORDS` would do.
    pub fn ask(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words))
    }

    /// Starts it, or starts it again on the same volume. It has new ports each time.
    pub fn spawn(&mut self) {
        let log = File::options().append(true).create(true).open(self.host.path("../server.log"));
        let words = format!("serve --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 {}", self.flags);
        let mut process = Running::of(self.command(&words).stderr(log.unwrap()));
        let url = process.line().strip_prefix("listening on ").map(String::from);
        self.url = url.unwrap_or_else(|| panic!("{}", self.host.read("../server.log")));
        self.process = Some(process);
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// Tells it to stop, and returns its status. Then its container ends.
    #[track_caller]
    pub fn stop(&mut self) -> Option<i32> {
        self.signal(Signal::TERM);
        let status = self.process.as_mut().unwrap().wait();
        self.kill();
        status
    }

    /// Ends every process, as the end of a container does. The volume stays.
    pub fn kill(&mut self) {
        self.process = None;
        let lab = Lab(&self.host);
        let all = lab.json("ls");
        let live =
            all["sandboxes"].as_array().unwrap().iter().filter(|it| it["state"] != "stopped");
        live.for_each(|it| lab.crash(it["name"].as_str().unwrap()));
        std::mem::forget(lab);
    }

    fn carries(&self, client: &Client) -> Client {
        let path = client.url.find("/v1/").map_or("", |at| &client.url[at..]);
        Client { url: format!("{}{path}", self.url), key: client.key.clone() }
    }

    /// The lines of its log with this `event`.
    pub fn logged(&self, event: &str) -> Vec<Value> {
        let log = self.host.read("../server.log");
        log.lines()
            .flat_map(serde_json::from_str)
            .filter(|it: &Value| it["event"] == event)
            .collect()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.process = None;
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.host.path("../server.log")).unwrap_or_default();
            let lines = log.lines().filter(|it| !it.contains(r#""event":"call""#));
            lines.for_each(|line| eprintln!("{}: {line}", self.name));
        }
        drop(Lab(&self.host));
    }
}

/// Waits until `holds`, and asks seldom enough for the pods to get on.
#[track_caller]
pub fn soon(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || {
        let done = holds();
        std::thread::sleep(std::time::Duration::from_millis(if done { 0 } else { 100 }));
        done
    });
}
