//! What a fleet stands on: the chart in a cluster, and a bucket.

#![allow(dead_code, reason = "the tests that use it are still to come")]

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::{fs, io, thread};

use serde_json::{Value, json};

use crate::support::Ran;
use crate::support::daemon::{Daemon, Site};
pub use crate::support::kube::Cluster;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/bulkhead");
pub const EVERY_OPTION: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fleet/every-option.yaml");

/// `name`, with a number that no other has.
pub fn fresh(name: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{name}-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Cluster {
    /// The one for all tests that leave the API server running.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> = LazyLock::new(Cluster::start);
        &SHARED
    }

    /// Puts the chart in a fresh namespace, for a fleet with this name.
    pub fn install(&self, name: &str) -> Release<'_> {
        self.install_with(name, "")
    }

    /// The same, with these words for `helm template`.
    pub fn install_with(&self, name: &str, words: &str) -> Release<'_> {
        let namespace = fresh(name);
        let script = format!(
            r#"set -e
            kubectl create namespace {namespace} >&2
            helm template {name} "$0" -n {namespace} --set fullnameOverride={name} {words} >{namespace}.yaml
            kubectl create --validate=false -f {namespace}.yaml >&2
            kubectl -n {namespace} create token {name} --duration 24h"#
        );
        let token = Ran::of(self.command("sh").args(["-c", &script, CHART])).ok().into();
        Release { cluster: self, name: name.into(), namespace, token }
    }
}

/// The chart, installed.
pub struct Release<'a> {
    pub cluster: &'a Cluster,
    /// The fleet's name.
    pub name: String,
    pub namespace: String,
    /// That of the chart's ServiceAccount.
    pub token: String,
}

impl Release<'_> {
    /// A new way to the API server, with the rights of a pod.
    pub fn connect(&self) -> Link {
        let relay = Relay::to(self.cluster.address());
        let kubeconfig = self.cluster.site.folder.join(fresh("kubeconfig"));
        self.cluster.write_config(&kubeconfig, relay.address, &self.namespace, &self.token);
        Link { kubeconfig, relay }
    }

    /// Runs `kubectl` in its namespace, as the administrator.
    pub fn kubectl(&self, words: &str) -> Ran {
        self.cluster.kubectl(&format!("-n {} {words}", self.namespace))
    }

    /// One of its objects, such as `statefulset/NAME`, as the API server has stored it.
    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(self.kubectl(&format!("get {object} -o json")).ok()).unwrap()
    }
}

/// One pod's way to the API server. It works for as long as this is kept.
pub struct Link {
    /// For `KUBECONFIG`.
    pub kubeconfig: PathBuf,
    pub relay: Relay,
}

/// The connections so far, or `None` while the relay is cut.
type Connections = Mutex<Option<Vec<Weak<[TcpStream; 2]>>>>;

/// Passes TCP on to a server, until it is cut.
pub struct Relay {
    /// It has the server's IP address, for which a certificate may be.
    pub address: SocketAddr,
    connections: Arc<Connections>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((server.ip(), 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let connections = Arc::new(Mutex::new(Some(Vec::new())));
        let shared = Arc::downgrade(&connections);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(connections) = shared.upgrade() else { return };
                if let Some(all) = &mut *connections.lock().unwrap()
                    && let Ok(server) = TcpStream::connect(server)
                {
                    all.push(join([client, server]));
                }
            }
        });
        Self { address, connections }
    }

    /// Breaks every connection, and new ones too.
    pub fn cut(&self) {
        let all = self.connections.lock().unwrap().take().unwrap_or_default();
        for ends in all.iter().filter_map(Weak::upgrade) {
            ends.iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
        }
    }

    pub fn mend(&self) {
        self.connections.lock().unwrap().get_or_insert_default();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        // Its thread wakes, finds that we have gone, and ends.
        self.connections = Arc::default();
        _ = TcpStream::connect(self.address);
    }
}

fn join(ends: [TcpStream; 2]) -> Weak<[TcpStream; 2]> {
    let ends = Arc::new(ends);
    for from in [0, 1] {
        let ends = ends.clone();
        thread::spawn(move || {
            let (mut source, mut sink) = (&ends[from], &ends[1 - from]);
            _ = sink.set_nodelay(true);
            _ = io::copy(&mut source, &mut sink);
            _ = sink.shutdown(Shutdown::Write);
        });
    }
    Arc::downgrade(&ends)
}

const S3_KEYS: (&str, &str) = ("test-access-key", "test-secret-key");
const S3_PORT: u16 = 28333;
const BUCKET: &str = "bulkhead";

/// SeaweedFS, with keys and a bucket.
pub struct S3 {
    server: Mutex<Option<Daemon>>,
    site: Site,
}

impl S3 {
    /// The one for all tests that leave it running.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<S3> = LazyLock::new(S3::start);
        &SHARED
    }

    pub fn start() -> Self {
        let this = Self { server: Mutex::default(), site: Site::new() };
        let keys = json!({"accessKey": S3_KEYS.0, "secretKey": S3_KEYS.1});
        let user = json!({"name": "test", "credentials": [keys], "actions": ["Admin"]});
        let config = json!({"identities": [user]}).to_string();
        fs::write(this.site.folder.join("s3.json"), config).unwrap();
        this.start_again();
        this
    }

    /// Kills the server. What it stored stays.
    pub fn stop(&self) {
        self.server.lock().unwrap().take();
    }

    /// Starts it, at the same address, and waits until it stores an object.
    pub fn start_again(&self) {
        let words = format!(
            "weed -logtostderr server -dir . -ip {} -master.telemetry=false -master.peers none
             -master.port 29333 -master.port.grpc 29334 -master.volumeSizeLimitMB 1024
             -volume.port 28080 -volume.port.grpc 28081 -volume.max 16 -volume.minFreeSpace 0
             -filer.port 28888 -filer.port.grpc 28889 -filer.localSocket filer.sock
             -s3 -s3.config s3.json -s3.port {S3_PORT} -s3.port.grpc 28334 -s3.port.iceberg 0
             -s3.localSocket s3.sock",
            self.site.ip
        );
        let put = |key, body| Ran::of(self.curl(key).args(["-X", "PUT", "-d", body])).code == 0;
        let is_up = || {
            put("", "");
            put("probe", "up")
        };
        *self.server.lock().unwrap() = Some(self.site.daemon(&words, is_up));
    }

    fn address(&self) -> SocketAddr {
        (self.site.ip, S3_PORT).into()
    }

    /// A signed request for a key of the bucket, or for a query. It fails on an error's status.
    pub fn curl(&self, key: &str) -> Command {
        let mut curl = self.site.command("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--max-time",
            "60",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
        ]);
        curl.args([
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-H",
            "Content-Type: text/plain",
        ]);
        curl.args(["--user", &format!("{}:{}", S3_KEYS.0, S3_KEYS.1)]);
        curl.arg(format!("http://{}/{BUCKET}/{key}", self.address()));
        curl
    }

    /// A fresh part of the bucket, behind a relay of its own.
    pub fn store(&self) -> Store<'_> {
        let prefix = fresh("fleet");
        let (url, relay) = (format!("s3://{BUCKET}/{prefix}"), Relay::to(self.address()));
        Store { s3: self, url, prefix, relay }
    }
}

/// One fleet's store. It works for as long as this is kept.
pub struct Store<'a> {
    pub s3: &'a S3,
    /// For `--store`.
    pub url: String,
    pub prefix: String,
    pub relay: Relay,
}

impl Store<'_> {
    /// What a server needs in its environment.
    pub fn variables(&self) -> [(&'static str, String); 5] {
        [
            ("AWS_ACCESS_KEY_ID", S3_KEYS.0.into()),
            ("AWS_SECRET_ACCESS_KEY", S3_KEYS.1.into()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ENDPOINT", format!("http://{}", self.relay.address)),
            ("AWS_ALLOW_HTTP", "true".into()),
        ]
    }

    /// The keys of its objects, from its prefix on.
    pub fn keys(&self) -> Vec<String> {
        let list = Ran::of(&mut self.s3.curl(&format!("?list-type=2&prefix={}%2F", self.prefix)));
        let start = format!("<Key>{}/", self.prefix);
        list.ok().split(&start).skip(1).map(|it| it.split('<').next().unwrap().into()).collect()
    }
}
