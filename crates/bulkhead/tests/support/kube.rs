//! A real etcd and Kubernetes API server, with RBAC. No kubelet or controller runs.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::json;

use super::Ran;
use super::daemon::{Daemon, Site};

const ADMIN_TOKEN: &str = "admin-of-a-test";

pub struct Cluster {
    api: Mutex<Option<Daemon>>,
    _etcd: Daemon,
    pub site: Site,
}

impl Cluster {
    pub fn start() -> Self {
        let site = Site::new();
        let (clients, peers) =
            (format!("http://{}:23790", site.ip), format!("http://{}:23800", site.ip));
        let etcd = format!(
            "etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls {clients}
             --advertise-client-urls {clients} --listen-peer-urls {peers}
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
        );
        let _etcd = site.daemon(&etcd, || site.answers(&[&format!("{clients}/health")]));
        let key = "ecparam -name prime256v1 -genkey -noout -out key.pem";
        Ran::of(site.command("openssl").args(key.split(' '))).ok();
        let admin = format!("{ADMIN_TOKEN},admin,admin,system:masters");
        fs::write(site.folder.join("tokens.csv"), admin).unwrap();
        let this = Self { api: Mutex::default(), _etcd, site };
        this.write_config(&this.admin_config(), this.address(), "default", ADMIN_TOKEN);
        this.start_api();
        this
    }

    pub fn address(&self) -> SocketAddr {
        (self.site.ip, 26443).into()
    }

    /// Kills the API server. What it stored stays.
    pub fn stop_api(&self) {
        self.api.lock().unwrap().take();
    }

    /// Starts it, at the same address, and waits until it is ready.
    pub fn start_api(&self) {
        let (ip, address) = (self.site.ip, self.address());
        let words = format!(
            "kube-apiserver --etcd-servers http://{ip}:23790 --cert-dir certs --token-auth-file tokens.csv
             --authorization-mode RBAC --bind-address {ip} --secure-port {} --advertise-address {ip}
             --endpoint-reconciler-type none --service-cluster-ip-range 198.18.0.0/16
             --service-account-issuer test --service-account-key-file key.pem
             --service-account-signing-key-file key.pem",
            address.port()
        );
        let url = format!("https://{address}/readyz");
        let is_up = || self.site.answers(&["--insecure", "--oauth2-bearer", ADMIN_TOKEN, &url]);
        *self.api.lock().unwrap() = Some(self.site.daemon(&words, is_up));
        // Servers that a test starts as another user read it too.
        for (path, mode) in [("", 0o755), ("certs", 0o755), ("certs/apiserver.crt", 0o644)] {
            fs::set_permissions(self.site.folder.join(path), Permissions::from_mode(mode)).unwrap();
        }
    }

    /// The administrator's kubeconfig.
    pub fn admin_config(&self) -> PathBuf {
        self.site.folder.join("admin.json")
    }

    /// `kubectl` or `helm`, as the administrator.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.site.command(program);
        command.env("KUBECONFIG", self.admin_config());
        command
    }

    /// Runs `kubectl` with these words, as the administrator.
    pub fn kubectl(&self, words: &str) -> Ran {
        Ran::of(self.command("kubectl").args(words.split_whitespace()))
    }

    /// The file that vouches for the API server.
    pub fn authority(&self) -> PathBuf {
        self.site.folder.join("certs/apiserver.crt")
    }

    pub fn write_config(&self, path: &Path, server: SocketAddr, namespace: &str, token: &str) {
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority": self.authority()});
        let context = json!({"cluster": "test", "user": "test", "namespace": namespace});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        });
        fs::write(path, config.to_string()).unwrap();
    }
}
