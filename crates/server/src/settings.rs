//! What the operator chooses for a server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_plan::{Access, Plan, Tier};
use bulkhead_runtime::Options;

use crate::error::{Kind, Result};

/// A server's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where it listens.
    pub listen: SocketAddr,
    /// The most that a sandbox gets, and what it gets unless its client asks for less.
    pub policy: Plan,
    /// Bulkhead's folder, and its binary.
    pub options: Options,
    /// Its certificate. Without one it speaks plain HTTP.
    pub tls: Option<Tls>,
    /// A sandbox's port has the name `PORT-ID.DOMAIN`. It may end in `:PORT`.
    pub domain: Option<String>,
    /// Whether every port needs a token, also one that an E2B client has left public.
    pub private_ports: bool,
    /// Names for stored images.
    pub templates: BTreeMap<String, String>,
    /// What usage costs.
    pub prices: Option<Prices>,
    /// Sandboxes at once, of all tenants.
    pub max_sandboxes: usize,
    /// How long a sandbox lives unless its client says otherwise.
    pub timeout: Option<Duration>,
    /// How long an MCP session lasts with no call and no open stream.
    pub mcp_idle: Duration,
    /// Whether it serves one program, and ends with its sandboxes when its standard input does.
    pub ephemeral: bool,
    /// The fleet that it is a pod of.
    pub fleet: Option<FleetSettings>,
}

/// A server's place in a fleet on Kubernetes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FleetSettings {
    /// The fleet's name. Its pods share the Secret `NAME-state`.
    pub name: String,
    /// This pod's name, which must stay with its volume.
    pub pod: String,
    /// Where it listens for the other pods.
    pub peer_listen: SocketAddr,
    /// What they dial, if that is another address. Port 0 stands for the one that it listens on.
    pub peer_address: Option<SocketAddr>,
    /// `s3://BUCKET/PREFIX`, where what must outlive a pod is kept.
    pub store: Option<String>,
    /// How long it may take to hand its sandboxes over.
    pub drain_time: Duration,
}

impl FleetSettings {
    /// The pod `pod` of the fleet `name`, with no store.
    pub fn new(name: String, pod: String) -> Self {
        let (peer_listen, drain_time) = (([0, 0, 0, 0], 8701).into(), Duration::from_secs(90));
        Self { name, pod, peer_listen, peer_address: None, store: None, drain_time }
    }
}

/// PEM files.
#[derive(Clone, Debug)]
pub struct Tls {
    /// The certificate, then its chain.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// Prices, in any one currency.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Prices {
    /// For a second of running.
    pub wall_second: f64,
    /// For a second of CPU time.
    pub cpu_second: f64,
    /// For a GiB of memory limit over a second of running.
    pub gb_second: f64,
    /// For a GPU over a second of running.
    pub gpu_second: f64,
    /// For a GiB sent or received.
    pub gb_transferred: f64,
}

impl Settings {
    /// A server at `listen` whose ceiling is `policy`.
    pub fn new(listen: SocketAddr, policy: Plan) -> Self {
        Self {
            listen,
            policy,
            options: Options::default(),
            tls: None,
            domain: None,
            private_ports: false,
            templates: BTreeMap::new(),
            prices: None,
            max_sandboxes: 4096,
            timeout: Some(Duration::from_hours(1)),
            mcp_idle: Duration::from_mins(15),
            ephemeral: false,
            fleet: None,
        }
    }

    /// Refuses a policy through which two tenants could meet, or that no sandbox could start with.
    pub(crate) fn check(&self) -> Result<()> {
        let plan = &self.policy;
        let access = plan.mounts.iter().map(|it| it.access);
        let mut access = access.chain(plan.volumes.iter().map(|it| it.access));
        let problem = if plan.workspace.is_some() {
            "a server's sandboxes have no workspace on the host; --mount shows a folder read-only"
        } else if !self.ephemeral && access.any(|it| it == Access::ReadWrite) {
            "every tenant would write to the same mount or volume; make it read-only"
        } else if !plan.network.publish.is_empty() {
            "sandboxes cannot share a published port; the server gives each port its own name"
        } else if self.ephemeral && self.fleet.is_some() {
            "a server that ends with its caller cannot be in a fleet"
        } else if plan.name.is_some() {
            "the server names its sandboxes itself; leave the name out"
        } else if matches!(plan.tier, Tier::Process | Tier::Wasm) {
            "a server needs the native, gvisor or microvm tier, which can keep a sandbox"
        } else {
            return Ok(bulkhead_runtime::tier::check(plan, &self.options).map(drop)?);
        };
        Kind::Refused.fail(problem)
    }
}
