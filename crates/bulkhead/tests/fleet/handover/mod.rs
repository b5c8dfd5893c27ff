//! What outlives a pod, with a real bucket and real claims.

mod claims;
mod drain;
mod kill;
mod outage;
mod sample;
mod snapshots;
mod tls;

use serde_json::{Value, json};

use crate::cluster::{Cluster, S3, Store};
use crate::rig::{Fleet, soon};
use crate::server::Client;
use crate::support::Ran;

/// `count` pods with a store.
fn start(flags: &str, count: usize) -> Fleet<'static> {
    Fleet::of(Cluster::shared(), Some(S3::shared().store()), flags, &vec![None; count])
}

impl Fleet<'_> {
    fn bucket(&self) -> &Store<'_> {
        self.store.as_ref().unwrap()
    }

    /// The keys of the objects that start so.
    fn objects(&self, start: &str) -> Vec<String> {
        self.bucket().keys().into_iter().filter(|it| it.starts_with(start)).collect()
    }

    fn object(&self, key: &str) -> Vec<u8> {
        let (store, key) = (self.bucket(), key.replace('@', "%40"));
        let got = store.s3.curl(&format!("{}/{key}", store.prefix)).output().unwrap();
        assert!(got.status.success(), "{got:?}");
        got.stdout
    }

    fn put_object(&self, key: &str, bytes: &[u8]) {
        let (store, file) = (self.bucket(), self.pods[0].host.write("object", bytes));
        let key = key.replace('@', "%40");
        Ran::of(store.s3.curl(&format!("{}/{key}", store.prefix)).arg("-T").arg(file)).ok();
    }

    /// The names of the claims' Leases.
    fn claims(&self) -> String {
        self.release.kubectl("get leases -l bulkhead/kind=sandbox -o name").ok().into()
    }

    /// A sandbox on the pod `at`, with its id in the file `mark`.
    fn marked(&self, at: usize, client: &Client, wish: Value) -> Client {
        let sandbox = self.create_on(at, client, wish);
        sandbox.sh(&format!("echo {} >mark", sandbox.id()));
        sandbox
    }

    /// The pods whose volumes have the sandbox.
    fn copies(&self, sandbox: &Client) -> Vec<usize> {
        let has = |at: &usize| {
            let all = self.pods[*at].ask("ls --json");
            all.ok().contains(sandbox.id())
        };
        (0..self.pods.len()).filter(has).collect()
    }

    /// How often a pod's log has `event` for the sandbox.
    fn count(&self, at: usize, event: &str, sandbox: &Client) -> usize {
        self.pods[at].logged(event).iter().filter(|it| it["sandbox"] == sandbox.id()).count()
    }
}

impl Client {
    #[track_caller]
    fn has_its_mark(&self) {
        assert_eq!(self.sh("cat mark"), self.id());
    }

    #[track_caller]
    fn act(&self, verb: &str) -> Value {
        self.post(&format!("/{verb}"), json!({})).ok()
    }

    #[track_caller]
    fn store(&self) {
        assert_eq!(self.act("pause")["stored"], true);
    }

    /// Tries again after a 503, as a client should.
    #[track_caller]
    fn patiently(&self, verb: &str) -> Value {
        let mut last = None;
        soon(verb, || last.insert(self.post(&format!("/{verb}"), json!({}))).status != 503);
        last.unwrap().ok()
    }

    /// The ids in a list of sandboxes, in its order.
    fn listed(&self) -> Vec<String> {
        let all = self.get("/v1/sandboxes").ok();
        let ids = all["sandboxes"].as_array().unwrap().iter();
        ids.map(|it| it["id"].as_str().unwrap().into()).collect()
    }
}
