//! The chart's container under runc, set up as a kubelet and containerd would. It shares the
//! machine's network, on an address of its own, and its image is the machine's `/usr`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, EVERY_OPTION, Release, S3};
use crate::rig::soon;
use crate::server::Client;
use crate::support::daemon::Site;
use crate::support::{Host, Ran, Running, descendants};

/// Where the pod's 65,536 ids begin on the machine.
const FIRST_ID: u32 = 0x1234_0000;

pub struct Pod {
    /// The bundle's `config.json`.
    pub config: Value,
    runc: Option<Running>,
    probe: Vec<String>,
    /// On the machine.
    user: u32,
    host: Host,
    site: Site,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The keys and contents of a Secret or a ConfigMap.
fn entries(release: &Release, kind: &str, name: &Value) -> Vec<(String, String)> {
    let object = release.get(&format!("{kind}/{}", text(name)));
    let contents = |it| match kind {
        "secret" => String::from_utf8(BASE64_STANDARD.decode(text(it)).unwrap()).unwrap(),
        _ => text(it).into(),
    };
    object["data"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, it)| (key.clone(), contents(it)))
        .collect()
}

impl Pod {
    /// The first pod of a release, not yet started.
    pub fn of(release: &Release) -> Self {
        let set = release.get(&format!("statefulset/{}", release.name));
        let spec = &set["spec"]["template"]["spec"];
        let (container, ids) = (&spec["containers"][0], &spec["securityContext"]);
        let (host, site, security) = (Host::new(), Site::new(), &container["securityContext"]);
        assert_eq!(host.uid(), 0, "runc needs root for a range of ids");
        let ip = site.ip.to_string();
        let words =
            |list| items(list).map(|it| text(it).replace("0.0.0.0", &ip).replace("127.0.0.1", &ip));
        let args: Vec<_> = words(&container["command"]).chain(words(&container["args"])).collect();
        let probe = words(&container["readinessProbe"]["exec"]["command"]).collect();

        let api = release.cluster.address();
        let mut env = vec![
            "PATH=/usr/local/bin:/usr/bin:/bin".into(),
            format!("KUBERNETES_SERVICE_HOST={}", api.ip()),
            format!("KUBERNETES_SERVICE_PORT={}", api.port()),
        ];
        let secrets = items(&container["envFrom"])
            .flat_map(|it| entries(release, "secret", &it["secretRef"]["name"]));
        env.extend(secrets.map(|(name, value)| format!("{name}={value}")));
        env.extend(items(&container["env"]).map(|it| {
            let value = match it["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => &format!("{}-0", release.name),
                Some("status.podIP") => &ip,
                _ => text(&it["value"]),
            };
            format!("{}={value}", text(&it["name"]))
        }));

        let group = FIRST_ID + ids["fsGroup"].as_u64().unwrap() as u32;
        let volume = |name: &str, files: Vec<(String, String)>| {
            let folder = host.folder(name);
            files.iter().for_each(|(key, it)| _ = host.write(&format!("{name}/{key}"), it));
            chown(&folder, Some(FIRST_ID), Some(group)).unwrap();
            fs::set_permissions(&folder, Permissions::from_mode(0o2775)).unwrap();
            folder
        };
        let bind = |source: PathBuf, to: &str, mode| json!({"source": source, "destination": to, "options": ["rbind", mode]});
        let account = [
            ("token", release.token.clone()),
            ("namespace", release.namespace.clone()),
            ("ca.crt", fs::read_to_string(release.cluster.authority()).unwrap()),
        ];
        let account = volume("account", account.map(|(name, it)| (name.into(), it)).into());
        let mut mounts = vec![
            json!({"destination": "/proc", "type": "proc", "source": "proc"}),
            json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}),
            bind("/sys".into(), "/sys", "ro"),
            json!({"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"}),
            bind("/usr".into(), "/usr", "ro"),
            bind("/etc/ssl".into(), "/etc/ssl", "ro"),
            bind(host.root.join("bin"), "/usr/local/bin", "ro"),
            bind(account, "/var/run/secrets/kubernetes.io/serviceaccount", "ro"),
        ];
        mounts.extend(items(&container["volumeMounts"]).map(|mount| {
            let source = items(&spec["volumes"]).find(|it| it["name"] == mount["name"]);
            let files =
                match source.map(|it| (&it["configMap"]["name"], &it["secret"]["secretName"])) {
                    Some((name @ Value::String(_), _)) => entries(release, "configmap", name),
                    Some((_, name @ Value::String(_))) => entries(release, "secret", name),
                    _ => Vec::new(),
                };
            let mode = if mount["readOnly"] == true { "ro" } else { "rw" };
            bind(volume(text(&mount["name"]), files), text(&mount["mountPath"]), mode)
        }));
        let root = format!(
            "mkdir root && ln -s usr/{{bin,lib,lib64,sbin}} root && chown {FIRST_ID}:{FIRST_ID} root"
        );
        host.outside(&root).clean();

        let added = items(&security["capabilities"]["add"]).map(|it| format!("CAP_{}", text(it)));
        let added: Vec<_> = added.collect();
        let range = json!([{"containerID": 0, "hostID": FIRST_ID, "size": 65536}]);
        let namespaces =
            ["user", "pid", "mount", "ipc", "uts", "cgroup"].map(|it| json!({"type": it}));
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": security["readOnlyRootFilesystem"]},
            "process": {
                "args": args, "env": env, "cwd": "/",
                "user": {"uid": ids["runAsUser"], "gid": ids["runAsGroup"]},
                "noNewPrivileges": security["allowPrivilegeEscalation"] == false,
                "capabilities": {"bounding": added, "permitted": added, "effective": added},
            },
            "mounts": mounts,
            "linux": {
                "namespaces": namespaces, "uidMappings": range, "gidMappings": range,
                "cgroupsPath": host.root.file_name().unwrap().to_str(),
            },
        });
        let user = FIRST_ID + ids["runAsUser"].as_u64().unwrap() as u32;
        let mut pod = Self { config, runc: None, probe, user, host, site };
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", pod.delegation()]});
        pod.config["hooks"] = json!({"createRuntime": [hook]});
        pod
    }

    /// A script that gives the pod its cgroups, as runc does with its systemd driver.
    fn delegation(&self) -> String {
        let (name, user) = (&self.config["linux"]["cgroupsPath"], self.user);
        format!(
            "/usr/bin/find /sys/fs/cgroup -name {name} -prune -exec /bin/chown -R {user} {{}} + || true"
        )
    }

    fn runc(&self, words: &str) -> std::process::Command {
        let mut runc = self.host.command("runc");
        runc.args(["--root", "../runc"]).args(words.split(' '));
        runc
    }

    pub fn start(&mut self) {
        self.host.write("config.json", self.config.to_string());
        let log = File::create(self.host.path("log")).unwrap();
        let mut runc = Running::of(self.runc("run pod").stderr(log));
        let listens = runc.line().starts_with("listening");
        self.runc = Some(runc);
        assert!(listens, "{}", self.host.read("log"));
    }

    /// Signals its first process, and returns the container's status.
    fn stop(&mut self, signal: Signal) -> Option<i32> {
        Ran::of(&mut self.runc(&format!("kill pod {}", signal.as_raw()))).clean();
        self.runc.take().unwrap().wait()
    }

    fn exec(&self, words: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Ran {
        Ran::of(self.runc("exec pod").args(words))
    }

    /// Waits until the readiness probe has this outcome, and prints `text`.
    #[track_caller]
    fn probes(&self, ready: bool, text: &str) {
        soon(&format!("the probe says {text}"), || {
            let probe = self.exec(&self.probe);
            eprintln!("{}", probe.stdout);
            (probe.code == 0) == ready && probe.stdout.contains(text)
        });
    }

    /// Waits until it is ready, and makes a token as the chart's notes say.
    fn client(&self, scheme: &str) -> Client {
        self.probes(true, "");
        let key = self.exec(["bulkhead", "token", "create", "me"]).clean().into();
        Client { url: format!("{scheme}://{}:8700", self.site.ip), key }
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        _ = self.runc("delete --force pod").output();
    }
}

#[test]
fn the_charts_container_serves_sandboxes_as_pid_1_of_a_user_namespace() {
    // runc gives the cgroup to the container's user, and crun to its root.
    for user in [1000, 0] {
        let values = format!(
            "--set security.runAsUser={user} --set 'server.extraArgs={{--memory=64M,--cpus=none,--allow=a.test}}'"
        );
        let values =
            values + " --set ingress.enabled=true,ingress.host=a.test,ingress.tlsSecretName=edge";
        let mut pod = Pod::of(&Cluster::shared().install_with("pod", &values));
        pod.start();
        let client = pod.client("http");
        soon("the token works", || client.get("/v1/me").status == 200);
        let sandbox = client.create(json!({}));
        assert_eq!(sandbox.sh("mkdir -p d/e; echo one >d/file; id -u; stat -c %a d"), "1000\n755");
        // The Ingress speaks TLS, though the pod does not.
        assert!(text(&sandbox.get("/ports/80").ok()["url"]).starts_with("https://80-"));
        let secrets = "ls -d /var/run/secrets /etc/bulkhead /var/lib/bulkhead";
        assert_eq!(pod.exec(["sh", "-c", secrets]).ok().lines().count(), 3);
        assert_eq!(sandbox.sh(&format!("{secrets}; env | grep -E 'KUBE|FLEET'; true")), "");
        let allocate = json!({"command": "dd if=/dev/zero of=/dev/null bs=96M count=1"});
        assert_eq!(sandbox.post("/commands", allocate).streamed().last["reason"], "out_of_memory");

        let fork = client.at(&sandbox.post("/fork", json!({})).ok());
        assert_eq!(fork.sh("rmdir d/e; echo two >>d/file; cat d/file"), "one\ntwo");
        let processes = |pod: &Pod| descendants(pod.runc.as_ref().unwrap().child.id()).len();
        let before = processes(&pod);
        fork.delete("").ok();
        soon("its keeper and its init are collected", || processes(&pod) <= before - 2);

        assert_eq!(pod.stop(Signal::KILL), Some(137));
        pod.start();
        pod.probes(true, "");
        assert_eq!(sandbox.sh("cat d/file"), "one");
        sandbox.delete("").ok();
        soon("only init and the server are left", || processes(&pod) == 2);
        assert_eq!(pod.stop(Signal::TERM), Some(0));
    }
}

#[test]
fn it_starts_with_every_option() {
    let (cluster, store) = (Cluster::shared(), S3::shared().store());
    // There is no registry to pull a template from.
    let values = format!(
        "-f {EVERY_OPTION} --set server.templates=null,store.url={},store.region=us-east-1,store.endpoint=http://{}",
        store.url, store.relay.address
    );
    let release = cluster.install_with("options", &values);
    let keys = store.variables().map(|(name, value)| format!("--from-literal {name}={value}"));
    release.kubectl(&format!("create secret generic store {}", keys[..2].join(" "))).ok();
    release.kubectl("create secret generic keys --from-literal API_KEY=hidden").ok();
    release
        .kubectl(
            "create secret tls certificate --cert certs/apiserver.crt --key certs/apiserver.key",
        )
        .ok();
    let mut pod = Pod::of(&release);
    pod.start();
    let client = pod.client("https");
    let call = |method, path: &str| {
        let ran = Ran::of(client.curl(method, path).args(["--insecure", "-d", "{}"]));
        serde_json::from_str::<Value>(ran.ok()).unwrap()
    };
    soon("the token works", || call("GET", "/v1/me")["error"].is_null());
    let sandbox = call("POST", "/v1/sandboxes");
    let id = sandbox["id"].as_str().unwrap_or_else(|| panic!("{sandbox}"));
    let port = call("GET", &format!("/v1/sandboxes/{id}/ports/80"));
    assert!(
        text(&port["url"]).starts_with(&format!("https://80-{id}.ports.example.net:443/")),
        "{port}"
    );
}

#[test]
fn a_pod_that_cannot_enforce_the_policy_says_why_in_its_probe_and_its_log() {
    let release = Cluster::shared().install("unfit");
    let mut pod = Pod::of(&release);
    let fit = pod.config.clone();
    // As the runtimes' default profiles do.
    let new_user = json!({"index": 0, "value": 0x1000_0000, "valueTwo": 0x1000_0000, "op": "SCMP_CMP_MASKED_EQ"});
    let filter = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
        {"names": ["clone", "unshare"], "action": "SCMP_ACT_ERRNO", "args": [new_user]},
        {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": 38},
    ]});
    for (key, value, fix) in [
        ("seccomp", filter, "seccompProfile"),
        ("readonlyPaths", json!(["/proc/sys"]), "procMount: Unmasked"),
    ] {
        pod.config["linux"][key] = value;
        pod.start();
        pod.probes(false, fix);
        assert_eq!(pod.stop(Signal::TERM), Some(0));
        assert!(pod.host.read("log").contains(fix));
        pod.config = fit.clone();
    }

    // The policy sets no limit, so a server outside a fleet would go on without the profile's.
    pod.config["hooks"] = json!({});
    pod.start();
    pod.probes(false, "cgroup_writable");
    let lease = || release.kubectl("get lease/unfit-0 -o json").stdout;
    soon("the other pods can tell", || lease().contains("cgroup_writable"));
    pod.host.outside(&pod.delegation());
    pod.probes(true, "");
}
