//! Makes images with umoci and skopeo, and serves them.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, thread};

use serde_json::Value;

use crate::support::{Host, Ran, Running, installed, run_words};

/// `edit FROM TO SCRIPT` adds a layer to an image of the layout `oci`.
const FUNCTIONS: &str = r#"set -e
new() { umoci new --image oci:$1; }
edit() {
  rm -rf b; umoci unpack --rootless --image oci:$1 b
  (cd b/rootfs; eval "$3"); umoci repack --image oci:$2 b
}
"#;

/// `base` is BusyBox. `app` adds two layers, with all that a layer can do, and settings.
const IMAGES: &str = r##"
umoci init --layout oci; new base
edit base base 'mkdir -p bin etc opt/old var/lib; cp /bin/busybox bin
  for name in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
  echo made-up > etc/os-release; touch etc/gone opt/old/a
  printf "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\nwww:x:33:33::/:/bin/sh\n" > etc/passwd'
edit base app 'rm etc/gone; mkdir -p app root/tools; echo one > app/a; ln app/a app/b
  touch -d @1500000000 app/a; printf "#!/bin/sh\necho tool \"\$@\"\n" > root/tools/tool
  chmod 700 root root/tools/tool; head -c 300000 /dev/urandom > app/noise'
mkdir fresh; touch fresh/b; umoci insert --rootless --image oci:app --opaque fresh /opt/old
umoci config --image oci:app --config.user root --config.workingdir /app \
  --config.env PATH=/root/tools:/bin --config.env GREETING='a b=c' --config.env HOME=/root \
  --config.entrypoint tool --config.entrypoint first --config.cmd default
"##;

/// Succeeds only in a whole `app`.
pub const IS_APP: &str = "--entrypoint= -- sh -ec 'test ! -e /etc/gone; test a -ef b; \
    test $(ls /opt/old) = b; test $(wc -c < noise) = 300000; test $(tool) = tool'";

/// A proxy that hangs up. Every test has it, so that no slip can reach a public registry.
static DEAD_END: LazyLock<String> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().for_each(drop));
    url
});

/// A folder of images that every caller can read, and the servers in `servers.py`.
pub struct Shop {
    home: Host,
    ports: Value,
    servers: Option<Running>,
}

impl Shop {
    pub fn empty() -> Self {
        Self { home: Host::new(), ports: Value::Null, servers: None }
    }

    /// With `base` and `app` in the layout `oci`, and then what `script` makes.
    pub fn with(script: &str) -> Self {
        let shop = Self::empty();
        shop.run(&format!("{IMAGES}{script}"));
        shop
    }

    /// The same, with both images in the registry, and the named servers running.
    pub fn serving(servers: &str) -> Self {
        let shop = Self::with("").start(&format!("registry {servers}"));
        shop.push("oci:oci:base", "base");
        shop.push("oci:oci:app", "app");
        shop
    }

    pub fn start(mut self, servers: &str) -> Self {
        let mut command = self.home.command(installed("test-venv").join("bin/python"));
        let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/images/servers.py");
        let mut running =
            Running::of(command.arg("-B").arg(program).args(servers.split_whitespace()));
        self.ports = serde_json::from_str(&running.line()).expect("the servers did not start");
        self.servers = Some(running);
        self
    }

    /// Runs a script in the folder, and returns its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.sh(&self.home, &format!("{FUNCTIONS}{script}\nchmod -R a+rX .")).ok().into()
    }

    /// `source` may start with skopeo's flags.
    pub fn push(&self, source: &str, name: &str) {
        self.run(&format!(
            "skopeo copy -q --dest-tls-verify=false {source} docker://$REGISTRY/{name}"
        ));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path(name)
    }

    /// The requests that the servers of our own have seen since the last call.
    pub fn seen(&self) -> String {
        let log = fs::read_to_string(self.path("seen")).unwrap_or_default();
        _ = fs::remove_file(self.path("seen"));
        log
    }

    /// A script on the host. `$SHOP` is the folder, `$RUN` is `bulkhead run`, and each server's
    /// name in capitals is its address.
    pub fn command(&self, host: &Host, script: &str) -> Command {
        let mut command = host.command("bash");
        command.args(["-c", script]).env("HTTPS_PROXY", &*DEAD_END).env("SHOP", &self.home.project);
        for (name, port) in self.ports.as_object().into_iter().flatten() {
            command.env(name.to_uppercase(), format!("127.0.0.1:{port}"));
        }
        command.env("RUN", format!("bulkhead {}", run_words()));
        command
    }

    pub fn sh(&self, host: &Host, script: &str) -> Ran {
        Ran::of(&mut self.command(host, script))
    }

    /// Imports an image of the layout under its own name, and returns its id.
    #[track_caller]
    pub fn import(&self, host: &Host, name: &str) -> String {
        self.sh(host, &format!("bulkhead image import $SHOP/oci {name} --select {name}"))
            .clean()
            .into()
    }

    /// `image ls`.
    pub fn listed(&self, host: &Host) -> Vec<Value> {
        let list: Value =
            serde_json::from_str(self.sh(host, "bulkhead image ls --json").clean()).unwrap();
        list["images"].as_array().unwrap().clone()
    }
}

/// How many images, layers, downloads and pieces of unfinished work are stored.
pub fn stock(host: &Host) -> [usize; 4] {
    let count =
        |part| fs::read_dir(host.path("../state/images").join(part)).map_or(0, Iterator::count);
    ["images", "layers", "downloads", "tmp"].map(count)
}
