//! Finds out what this host can enforce, by starting real sandboxes.

use bulkhead_jail::Jail;
use bulkhead_plan::report::LayerState::{self, Enforced, Partial, Unavailable};
use bulkhead_plan::{Accel, Hypervisor, Layer, Plan, Profile, Tier, Workspace, WorkspaceMode};

use crate::error::{Error, Result, Step};
use crate::{Command, Options, Sandbox, Stdio, layers, tier};

/// One protection or feature, and whether this host has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// A layer's name, or `egress` or `workspace`.
    pub name: &'static str,
    /// Whether it is there.
    pub state: LayerState,
    /// Whether no sandbox starts without it.
    pub essential: bool,
    /// What was found.
    pub detail: String,
    /// What a user can do about a lack.
    pub fix: Option<String>,
}

impl Finding {
    fn new(name: &'static str, state: LayerState, detail: impl Into<String>) -> Self {
        Self { name, state, essential: false, detail: detail.into(), fix: None }
    }

    fn fixed_by(self, fix: &str) -> Self {
        Self { fix: (self.state != Enforced).then(|| fix.into()), ..self }
    }

    /// An error's text is its cause, a semicolon, and its fix.
    fn of_trial(name: &'static str, outcome: &Result<()>, detail: &str) -> Self {
        let Err(error) = outcome else { return Self::new(name, Enforced, detail) };
        let text = error.to_string();
        match text.split_once("; ") {
            Some((cause, fix)) => Self::new(name, Unavailable, cause).fixed_by(fix),
            None => Self::new(name, Unavailable, text),
        }
    }
}

/// Examines this host. It sends no traffic.
pub fn examine() -> Vec<Finding> {
    let mut plan = Plan::new(Profile::Agent);
    (plan.name, plan.toolchains) = (Some("doctor".into()), false);
    let started = trial(&plan);
    let essential = |layer: Layer, detail| Finding {
        essential: true,
        ..Finding::of_trial(layer.name(), &started, detail)
    };
    let mut findings =
        vec![essential(Layer::Namespaces, "user, PID, mount, network, UTS, IPC and cgroup")];
    // The rest can only be tried from inside.
    let (Ok(()), Ok(sandbox)) = (&started, Sandbox::start(&plan)) else {
        return findings;
    };
    findings.extend([
        essential(Layer::Seccomp, "an allowlist of system calls"),
        essential(Layer::Capabilities, "every set is empty"),
        essential(Layer::NoNewPrivs, "set"),
        landlock(sandbox.jail()),
        apparmor(sandbox.jail()),
        cgroups(sandbox.jail()),
        Finding::of_trial(
            "egress",
            &trial_of_egress(plan.clone()),
            "nftables steers it to the gateway",
        ),
        Finding::of_trial("workspace", &trial_of_workspace(plan), "this folder can be granted"),
    ]);
    findings
}

/// Which tiers this host can run. It boots no virtual machine, and does not open `/dev/kvm`.
pub fn tiers() -> Vec<Finding> {
    let plan = |tier, accel| {
        let mut plan = Plan::new(Profile::Agent);
        (plan.name, plan.toolchains) = (Some("doctor".into()), false);
        (plan.tier, plan.accel, plan.limits.millicpus) = (tier, accel, None);
        plan
    };
    let tried =
        |tier: Tier, detail| Finding::of_trial(tier.name(), &trial(&plan(tier, None)), detail);
    let native = tried(Tier::Native, "the host's kernel, in namespaces");
    let process = tried(Tier::Process, "weaker than native, and it needs no namespace");
    if native.state != Enforced {
        return vec![native, process];
    }
    let (name, options) = (Tier::Microvm.name(), Options::default());
    let emulated = tier::check(&plan(Tier::Microvm, Some(Accel::Tcg)), &options);
    let microvm = match tier::has_kvm() {
        Err(lack) if emulated.is_ok() => {
            Finding::new(name, Partial, "only with --accel tcg, which is not a security boundary")
                .fixed_by(&format!("it needs KVM, and {lack}"))
        }
        _ => Finding::of_trial(name, &emulated, "QEMU, a kernel and KVM"),
    };
    let mut with_firecracker = plan(Tier::Microvm, None);
    with_firecracker.monitor = Hypervisor::Firecracker;
    let firecracker = tier::check(&with_firecracker, &options);
    let firecracker = Finding::of_trial("firecracker", &firecracker, "it is unverified");
    vec![native, tried(Tier::Gvisor, "gVisor's kernel, by runsc"), microvm, firecracker, process]
}

fn trial(plan: &Plan) -> Result<()> {
    let mut sandbox = Sandbox::start(plan)?;
    let command = Command::new(["true"]).stdin(Stdio::Null).stdout(Stdio::Null).stderr(Stdio::Null);
    let exit = sandbox.run(command.last())?;
    let notes = sandbox.finish()?.notes;
    match exit.code {
        0 => Ok(()),
        code => Err(Error::Refused(format!("`true` ended with {code}; {}", notes.join("; ")))),
    }
}

fn trial_of_egress(mut plan: Plan) -> Result<()> {
    plan.network.allow.extend("doctor.invalid".parse::<bulkhead_plan::host::HostRule>());
    trial(&plan)
}

fn trial_of_workspace(mut plan: Plan) -> Result<()> {
    let here = std::env::current_dir().step("find the current folder")?;
    plan.workspace = Some(Workspace::new(here, WorkspaceMode::ReadWrite));
    trial(&plan)
}

fn landlock(jail: &Jail) -> Finding {
    let name = Layer::Landlock.name();
    let Some(abi) = jail.landlock() else {
        return Finding::new(name, Unavailable, "the kernel lacks it")
            .fixed_by(layers::fix(Layer::Landlock));
    };
    let sockets = match abi.guards_sockets() {
        true => "which also guards the host's Unix sockets",
        false => "so Unix sockets in granted folders are covered at each start",
    };
    Finding::new(name, Enforced, format!("version {}, {sockets}", abi.version()))
}

fn apparmor(jail: &Jail) -> Finding {
    let (state, detail) = match jail.apparmor() {
        Some(name) => (Enforced, format!("the profile {name}")),
        None if crate::apparmor::is_enabled() => {
            (Unavailable, "no profile of ours is loaded".into())
        }
        None => (Unavailable, "the kernel lacks it".into()),
    };
    Finding::new(Layer::Apparmor.name(), state, detail).fixed_by(layers::fix(Layer::Apparmor))
}

fn cgroups(jail: &Jail) -> Finding {
    let limits = jail.limits();
    let state = layers::of_cgroups(&limits);
    let detail = match state {
        Enforced => format!("memory, CPU and processes, on v{}", if limits.v1 { 1 } else { 2 }),
        Partial => format!("no writable cgroup for {}", limits.missing_names()),
        _ => "none is writable, so default limits are not enforced".into(),
    };
    Finding::new(Layer::Cgroups.name(), state, detail).fixed_by(layers::fix(Layer::Cgroups))
}
