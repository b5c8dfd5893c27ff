//! Every key and flag, in the one table that the parser, the command line and the schema read.

use bulkhead_plan::browser::Engine;
use bulkhead_plan::{Accel, Hypervisor, Layer, Profile, Tier, Tool, WorkspaceMode};

use crate::draft::{Draft, Setting, checked_name};
use crate::{hide, logins, network, paths, requests, secrets, units, words};

/// Reads one value into the draft, or says what is wrong with it.
type Apply = for<'a> fn(&mut Draft<'a>, &'a Setting) -> Result<(), String>;

/// The TOML that a key, or an item of its list, takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// The format's version.
    Version,
    /// A boolean. Its flag takes no value.
    Switch,
    /// A string.
    Text,
    /// A string from a fixed set.
    Choice(fn() -> Vec<&'static str>),
    /// A string that may hold several host rules, with commas between.
    Hosts,
    /// A string that may hold several words, likewise.
    Words,
    /// A number or a string.
    Amount,
    /// A table of variables.
    Variables,
    /// A list of tables with these keys. The key itself is applied at the start of each.
    Tables(&'static [Key]),
    /// A table of such tables. The key itself is applied to the name of each.
    Named(&'static [Key]),
}

#[derive(Debug)]
pub(crate) struct Key {
    /// `table.name`, or `name` at the top of the file. Empty for a flag with no key.
    pub path: &'static str,
    /// The flag without its dashes, and what its help calls the value.
    pub flag: Option<(&'static str, &'static str)>,
    pub kind: Kind,
    pub list: bool,
    /// Whether an empty list is refused, since leaving the key out means everything.
    pub never_empty: bool,
    pub help: &'static str,
    pub apply: Apply,
}

impl Key {
    pub const fn one(path: &'static str, kind: Kind, help: &'static str, apply: Apply) -> Self {
        Self { path, flag: None, kind, list: false, never_empty: false, help, apply }
    }

    pub const fn many(path: &'static str, kind: Kind, help: &'static str, apply: Apply) -> Self {
        Self { list: true, ..Self::one(path, kind, help, apply) }
    }

    pub const fn never_empty(self) -> Self {
        Self { never_empty: true, ..self }
    }

    const fn flag(self, name: &'static str, value: &'static str) -> Self {
        Self { flag: Some((name, value)), ..self }
    }

    /// The table, which is empty at the top of the file, and the name in it.
    pub fn place(&self) -> (&'static str, &'static str) {
        self.path.rsplit_once('.').unwrap_or(("", self.path))
    }
}

/// The most items in one list of a file, or given by one flag.
pub(crate) const MAX_ITEMS: usize = 1024;

const PROFILES: &[(&str, Profile)] =
    &[("agent", Profile::Agent), ("dev", Profile::Dev), ("browser", Profile::Browser)];

const TIERS: &[(&str, Tier)] = &[
    ("native", Tier::Native),
    ("gvisor", Tier::Gvisor),
    ("microvm", Tier::Microvm),
    ("process", Tier::Process),
    ("wasm", Tier::Wasm),
];

const ACCELS: &[(&str, Accel)] = &[("kvm", Accel::Kvm), ("tcg", Accel::Tcg)];

const MONITORS: &[(&str, Hypervisor)] =
    &[("qemu", Hypervisor::Qemu), ("firecracker", Hypervisor::Firecracker)];

const TOOLS: &[(&str, Tool)] = &[
    ("run_code", Tool::RunCode),
    ("bash", Tool::Bash),
    ("text_editor", Tool::TextEditor),
    ("files", Tool::Files),
    ("browser", Tool::Browser),
    ("computer", Tool::Computer),
    ("subagents", Tool::Subagents),
];

const ENGINES: &[(&str, Engine)] =
    &[("chromium", Engine::Chromium), ("firefox", Engine::Firefox), ("camoufox", Engine::Camoufox)];

const MODES: &[(&str, Option<WorkspaceMode>)] = &[
    ("rw", Some(WorkspaceMode::ReadWrite)),
    ("ro", Some(WorkspaceMode::ReadOnly)),
    ("review", Some(WorkspaceMode::Review)),
    ("none", None),
];

const INSPECT: &[(&str, bool)] = &[("needed", false), ("all", true)];
const PROXY: &[(&str, bool)] = &[("env", false), ("none", true)];

fn layers() -> Vec<(&'static str, Layer)> {
    Layer::ALL.iter().map(|&layer| (layer.name(), layer)).collect()
}

fn names<T>(choices: &[(&'static str, T)]) -> Vec<&'static str> {
    choices.iter().map(|(name, _)| *name).collect()
}

#[rustfmt::skip]
pub(crate) static KEYS: &[Key] = &[
    Key::one("version", Kind::Version, "The version of the policy format", |_, _| Ok(())),
    Key::one("profile", Kind::Choice(|| names(PROFILES)),
        "The default limits: agent (the default), dev or browser",
        |d, s| words::choose(s.text()?, PROFILES).map(|profile| d.plan.profile = profile),
    ).flag("profile", "PROFILE"),
    Key::one("name", Kind::Text, "The sandbox's name in reports", |d, s| d.name(s.text()?))
        .flag("name", "NAME"),
    Key::one("tier", Kind::Choice(|| names(TIERS)),
        "The kind of wall: native (the default), gvisor, microvm, process or wasm",
        |d, s| words::choose(s.text()?, TIERS).map(|tier| d.plan.tier = tier),
    ).flag("tier", "TIER"),
    Key::one("min_tier", Kind::Choice(|| names(TIERS)),
        "The weakest tier on which the command may start",
        |d, s| words::choose(s.text()?, TIERS).map(|tier| d.plan.min_tier = Some(tier)),
    ),
    Key::one("accel", Kind::Choice(|| names(ACCELS)),
        "How a microVM runs: kvm (the default), or tcg, which is slow and no security boundary",
        |d, s| words::choose(s.text()?, ACCELS).map(|accel| d.plan.accel = Some(accel)),
    ).flag("accel", "ACCEL"),
    Key::one("monitor", Kind::Choice(|| names(MONITORS)),
        "What runs a microVM: qemu (the default), or firecracker, which is unverified",
        |d, s| words::choose(s.text()?, MONITORS).map(|monitor| d.plan.monitor = monitor),
    ).flag("monitor", "MONITOR"),
    Key::one("image", Kind::Text, "Run in this container image, which is pulled if it is not stored",
        |d, s| s.text().map(|name| d.plan.image = Some(name.trim().into())),
    ).flag("image", "REF"),
    Key::many("require", Kind::Choice(|| names(&layers())),
        "Layers without which the command must not start",
        |d, s| words::choose(s.text()?, &layers()).map(|layer| d.plan.require.extend([layer])),
    ),

    Key::one("limits.memory", Kind::Amount, "Memory, such as 384M; `none` lifts any limit",
        |d, s| units::memory(s.text()?).map(|size| d.limits.memory = Some((size, s))),
    ).flag("memory", "SIZE"),
    Key::one("limits.memory_soft", Kind::Amount,
        "Memory above which the sandbox is reclaimed from first",
        |d, s| units::memory(s.text()?).map(|size| d.limits.memory_soft = Some((size, s))),
    ),
    Key::one("limits.cpus", Kind::Amount, "CPU quota in cores, such as 0.5",
        |d, s| units::cpus(s.text()?).map(|quota| d.limits.millicpus = Some(quota)),
    ).flag("cpus", "CORES"),
    Key::one("limits.cpu_weight", Kind::Amount, "Share of a busy CPU; other processes have 100",
        |d, s| units::cpu_weight(s.text()?).map(|weight| d.limits.cpu_weight = Some(weight)),
    ).flag("cpu-weight", "WEIGHT"),
    Key::one("limits.pids", Kind::Amount, "Processes and threads",
        |d, s| units::pids(s.text()?).map(|count| d.limits.pids = Some(count)),
    ).flag("pids", "COUNT"),
    Key::one("limits.io_read", Kind::Amount, "Bytes a second read from each disk, such as 50M",
        |d, s| units::rate(s.text()?).map(|rate| d.limits.io_read = rate),
    ).flag("io-read", "SIZE"),
    Key::one("limits.io_write", Kind::Amount, "Bytes a second written to each disk",
        |d, s| units::rate(s.text()?).map(|rate| d.limits.io_write = rate),
    ).flag("io-write", "SIZE"),
    Key::one("limits.timeout", Kind::Amount, "Wall time, such as 30s or 1h30m",
        |d, s| units::timeout(s.text()?).map(|time| d.limits.timeout = time),
    ).flag("timeout", "TIME"),
    Key::one("limits.tmpfs", Kind::Amount, "Space in the home and the temporary folders together",
        |d, s| units::tmpfs(s.text()?).map(|size| d.limits.tmpfs = Some((size, s))),
    ).flag("tmpfs-size", "SIZE"),
    Key::one("limits.disk", Kind::Amount, "Space in stored files: kept folders, a review, volumes",
        |d, s| units::disk(s.text()?).map(|size| d.limits.disk = Some(size)),
    ).flag("disk", "SIZE"),
    Key::one("limits.lifetime", Kind::Amount, "End a long-lived sandbox this long after `create`",
        |d, s| units::timeout(s.text()?).map(|time| d.limits.lifetime = time),
    ).flag("lifetime", "TIME"),
    Key::one("limits.idle", Kind::Amount, "Pause a long-lived sandbox that is idle for this long",
        |d, s| units::timeout(s.text()?).map(|time| d.limits.idle = Some(time)),
    ).flag("idle", "TIME"),
    Key::one("limits.reveal", Kind::Switch, "Let runtimes read the limits, to size their heaps",
        |d, s| s.switch().map(|on| d.limits.reveal = Some(on)),
    ),

    Key::one("workspace.path", Kind::Text, "The project folder (default: here)",
        |d, s| d.workspace_path(s),
    ).flag("workspace", "DIR"),
    Key::one("workspace.mode", Kind::Choice(|| names(MODES)),
        "Access to the workspace: rw (the default), ro, review or none",
        |d, s| words::choose(s.text()?, MODES).map(|mode| d.mode = Some((mode, s))),
    ).flag("workspace-mode", "MODE"),
    Key::one("workspace.allow_broad", Kind::Switch, "Accept `/` or the whole home as the workspace",
        |d, s| s.switch().map(|on| d.allow_broad = on),
    ).flag("allow-broad-workspace", ""),

    Key::many("files.hide", Kind::Text, "Withhold the workspace files that match a glob",
        |d, s| hide::glob(s.text()?).map(|glob| d.hide.push((glob, s))),
    ).flag("hide", "GLOB"),
    Key::many("files.mounts", Kind::Text,
        "Show a host file, folder or Unix socket, read-only unless `:rw`",
        |d, s| paths::mount(&s.value, d.base(s), d.caller).map(|mount| d.mounts.push((mount, s))),
    ).flag("mount", "SRC[:DST][:rw]"),
    Key::many("files.volumes", Kind::Text, "Show a named, stored folder, such as a package cache",
        |d, s| d.volume(s.text()?),
    ).flag("volume", "NAME:PATH[:ro]"),
    Key::one("files.toolchains", Kind::Switch, "Show the toolchains on the caller's PATH",
        |d, s| s.switch().map(|on| d.plan.toolchains = on),
    ),

    Key::many("env.pass", Kind::Text, "Variables that keep the caller's value",
        |d, s| d.passed_variable(s),
    ),
    Key::one("env.set", Kind::Variables, "Variables with a fixed value", |d, s| d.variable(s)),
    Key::many("", Kind::Text, "Set a variable, or pass on the caller's value", |d, s| d.variable(s))
        .flag("env", "NAME[=VALUE]"),

    Key::one("process.workdir", Kind::Text,
        "Where commands start (default: the image's WORKDIR, else the workspace)",
        |d, s| d.path(s).map(|path| d.plan.workdir = Some(path)),
    ).flag("workdir", "DIR"),
    Key::one("process.tracing", Kind::Switch, "Let processes inside trace each other (strace, gdb)",
        |d, s| s.switch().map(|on| d.plan.tracing = on),
    ).flag("allow-tracing", ""),

    Key::one("gpu.all", Kind::Switch, "Grant every GPU, which exposes its kernel driver",
        |d, s| s.switch().map(|on| d.all_gpus = on),
    ).flag("gpu", ""),
    Key::many("gpu.devices", Kind::Words, "Grant only this GPU: a number, or a CDI name",
        |d, s| s.text().map(|name| d.plan.gpu.push(name.into())),
    ).flag("gpu-device", "NAME"),

    Key::many("network.allow", Kind::Hosts,
        "Allow a name, *.wildcard, address, range or @preset (default ports: 80 and 443)",
        |d, s| network::rules(s.text()?).map(|rules| d.allow.push((rules, s))),
    ).flag("allow", "HOST[:PORT]"),
    Key::many("network.deny", Kind::Hosts, "Refuse a host, whatever allows it (default: all ports)",
        |d, s| network::rules(s.text()?).map(|rules| d.deny.push((rules, s))),
    ).flag("deny", "HOST[:PORT]"),
    Key::many("network.resolve", Kind::Text, "Dial this address for that name; grants nothing",
        |d, s| network::pin(s.text()?).map(|pin| d.pins.push((pin, s))),
    ).flag("resolve", "HOST:PORT=ADDR:PORT"),
    Key::many("network.ca", Kind::Text, "Also trust the certificate authorities in a PEM file",
        |d, s| d.path(s).map(|path| d.plan.network.ca.push(path)),
    ).flag("ca", "FILE"),
    Key::many("network.publish", Kind::Amount, "Open a port inside on the host's loopback",
        |d, s| network::publish(s.text()?).map(|ports| d.publish.push((ports, s))),
    ).flag("publish", "[HOSTPORT:]PORT"),
    Key::many("network.host_ports", Kind::Amount, "Open a port on the host's loopback inside",
        |d, s| network::port(s.text()?).map(|port| d.host_ports.push((port, s))),
    ).flag("host-port", "PORT"),
    Key::one("network.proxy", Kind::Choice(|| names(PROXY)),
        "The proxy to go through: env (the default: HTTPS_PROXY and its like) or none",
        |d, s| words::choose(s.text()?, PROXY).map(|none| d.plan.network.ignore_proxy = none),
    ).flag("proxy", "env|none"),
    Key::one("network.inspect", Kind::Choice(|| names(INSPECT)),
        "Where TLS is opened: needed (the default: for secrets and request rules) or all",
        |d, s| words::choose(s.text()?, INSPECT).map(|all| d.plan.network.inspect_all = all),
    ).flag("inspect", "needed|all"),
    Key::many("network.private", Kind::Hosts,
        "Allow a host whose data must stay in: reaching it closes the other hosts",
        |d, s| network::rules(s.text()?).map(|rules| d.private(rules, s)),
    ).flag("private", "HOST[:PORT]"),
    Key::many("network.after_private", Kind::Hosts,
        "Allow a host, and keep it open once a private one was reached",
        |d, s| network::rules(s.text()?).map(|rules| d.after_private(rules, s)),
    ).flag("after-private", "HOST[:PORT]"),
    Key::one("network.blocked_pages", Kind::Switch,
        "Show a browser a page that names a refused host",
        |d, s| s.switch().map(|on| d.plan.network.blocked_pages = on),
    ).flag("blocked-pages", ""),
    Key::many("network.rule", Kind::Tables(requests::FIELDS), "Rules for HTTP requests",
        |d, s| { d.rules.push((Default::default(), s)); Ok(()) },
    ),
    Key::one("secrets", Kind::Named(secrets::FIELDS),
        "Put a handle in $NAME, and swap it for the value toward HOST, which is allowed",
        secrets::open,
    ).flag("secret", "NAME@HOST"),
    Key::one("logins", Kind::Named(logins::FIELDS),
        "Add a stored login's cookies to the requests for HOST, which is allowed",
        logins::open,
    ).flag("login", "NAME@HOST"),

    Key::one("desktop.screen", Kind::Text, "The desktop's size in pixels (default: 1280x800)",
        |d, s| d.screen(s.text()?),
    ).flag("screen", "WIDTHxHEIGHT"),

    Key::one("browser.engine", Kind::Choice(|| names(ENGINES)),
        "The browser: chromium (the default), firefox, or camoufox, which is unverified",
        |d, s| words::choose(s.text()?, ENGINES).map(|engine| d.plan.browser.engine = engine),
    ).flag("engine", "ENGINE"),
    Key::one("browser.path", Kind::Text, "The browser's program (default: the one on the PATH)",
        |d, s| d.path(s).map(|path| d.plan.browser.program = Some(path)),
    ).flag("browser-path", "FILE"),
    Key::one("browser.identity", Kind::Text,
        "The agent whose fingerprint the browser shows (default: the sandbox's name)",
        |d, s| checked_name(s.text()?).map(|name| d.plan.browser.identity = Some(name)),
    ).flag("identity", "NAME"),
    Key::one("browser.download_limit", Kind::Amount, "Space for the browser's downloads (default: 256M)",
        |d, s| units::tmpfs(s.text()?).map(|size| d.plan.browser.download_bytes = size),
    ).flag("download-limit", "SIZE"),

    Key::one("audit.queries", Kind::Switch, "Record the values of query parameters",
        |d, s| s.switch().map(|on| d.plan.network.record_queries = on),
    ),
    Key::one("audit.bodies", Kind::Switch, "Record the start of each visible request's body",
        |d, s| s.switch().map(|on| d.plan.network.record_bodies = on),
    ),

    Key::many("tools.allow", Kind::Choice(|| names(TOOLS)),
        "Grant only the tools named; run_code also lets `bulkhead code` inside start a sibling",
        |d, s| words::choose(s.text()?, TOOLS).map(|tool| d.plan.grant_tool(tool)),
    ).never_empty().flag("tool", "TOOL"),
];
