//! Makes a plan that grants no more than another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bulkhead_plan::host::{HostPattern, HostRule};
use bulkhead_plan::limits::Controller;
use bulkhead_plan::login::Login;
use bulkhead_plan::secret::Secret;
use bulkhead_plan::{Access, Network, Plan, Screen, Tier, Tool};
use serde::{Deserialize, Serialize};

use crate::error::quote;
use crate::network::includes;

/// What is asked for beneath a ceiling. What is left out is as in the ceiling. It has no way to
/// name a path of the host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wish {
    /// The ceiling's tier, or a stronger one.
    pub tier: Option<Tier>,
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Thousandths of a core.
    pub millicpus: Option<u32>,
    /// Processes and threads.
    pub pids: Option<u32>,
    /// Bytes of disk.
    pub disk: Option<u64>,
    /// The wall time of each command.
    pub timeout: Option<Duration>,
    /// GPUs, as the ceiling names them. Any, if it has `all`.
    pub gpu: Option<Vec<String>>,
    /// The only hosts that may be dialled.
    pub allow: Option<Vec<HostRule>>,
    /// Further exceptions.
    pub deny: Vec<HostRule>,
    /// The only secrets, by name.
    pub secrets: Option<Vec<String>>,
    /// The only logins, by name.
    pub logins: Option<Vec<String>>,
    /// The size of its desktop, which costs only its own memory.
    pub screen: Option<Screen>,
    /// The only tools.
    pub tools: Option<BTreeSet<Tool>>,
    /// Further variables.
    pub env: BTreeMap<String, String>,
}

/// The plan for `wish`. The error names the first thing in it that is above `ceiling`.
pub fn grant(ceiling: &Plan, wish: &Wish) -> Result<Plan, String> {
    let mut excess = None;
    let plan = narrow(ceiling, wish, &mut |what| _ = excess.get_or_insert(what));
    excess.map_or(Ok(plan), Err)
}

/// What both `ceiling` and `wish` grant: each thing that is too much is cut down to the ceiling.
pub fn meet(ceiling: &Plan, wish: &Wish) -> Plan {
    narrow(ceiling, wish, &mut |_| {})
}

type Excess<'a> = &'a mut dyn FnMut(String);

fn narrow(ceiling: &Plan, wish: &Wish, excess: Excess<'_>) -> Plan {
    let mut plan = ceiling.clone();
    if let Some(tier) = wish.tier.filter(|tier| *tier != ceiling.tier) {
        if wall(tier) > wall(ceiling.tier) {
            plan.tier = tier;
        } else {
            let own = ceiling.tier.name();
            excess(format!("the {} tier is no stronger than {own}, the policy's", tier.name()));
        }
    }
    if plan.is_emulated() && ceiling.tier == Tier::Gvisor {
        excess("an emulated microvm is no stronger than gvisor, the policy's tier".into());
        plan.tier = ceiling.tier;
    }

    let limits = &mut plan.limits;
    let asked = [
        (Controller::Memory, lower("memory", &mut limits.memory, wish.memory, excess)),
        (Controller::Cpu, lower("cpus", &mut limits.millicpus, wish.millicpus, excess)),
        (Controller::Pids, lower("pids", &mut limits.pids, wish.pids, excess)),
    ];
    limits.required.extend(asked.into_iter().filter_map(|(it, lowered)| lowered.then_some(it)));
    lower("disk", &mut limits.disk, wish.disk, excess);
    lower("timeout", &mut limits.timeout, wish.timeout, excess);
    limits.memory_soft = limits.memory_soft.map(|soft| soft.min(limits.memory.unwrap_or(soft)));
    limits.tmpfs = limits.tmpfs.map(|size| size.min(limits.memory.unwrap_or(size)));

    if let Some(gpus) = &wish.gpu {
        let granted = |gpu: &String| ceiling.gpu.iter().any(|own| own == gpu || own == "all");
        plan.gpu = only(gpus, granted, |gpu| format!("GPU {}", quote(gpu)), excess);
    }
    if let Some(tools) = &wish.tools {
        let name = |tool: &Tool| format!("tool {}", tool.name());
        let tools = only(tools, |tool| ceiling.offers(*tool), name, excess);
        plan.tools.retain(|tool| tools.contains(tool));
        plan.offered = Some(tools.into_iter().collect());
    }
    plan.screen = wish.screen.or(plan.screen);
    narrow_network(&mut plan.network, wish, excess);
    for (name, value) in &wish.env {
        match name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            true => excess(format!("{} cannot be set as a variable", quote(name))),
            false => _ = plan.env.insert(name.clone(), value.into()),
        }
    }
    plan
}

fn narrow_network(network: &mut Network, wish: &Wish, excess: Excess<'_>) {
    if let Some(names) = &wish.secrets {
        let granted = |name: &String| network.secrets.iter().any(|own| own.name == *name);
        let names = only(names, granted, |name| format!("secret {}", quote(name)), excess);
        network.secrets.retain(|secret| names.contains(&secret.name));
    }
    if let Some(names) = &wish.logins {
        let granted = |name: &String| network.logins.iter().any(|own| own.name == *name);
        let names = only(names, granted, |name| format!("login {}", quote(name)), excess);
        network.logins.retain(|login| names.contains(&login.name));
    }
    if let Some(rules) = &wish.allow {
        let own = std::mem::take(&mut network.allow);
        let name = |rule: &HostRule| format!("rule that covers {rule}");
        let mut allow = only(rules, |rule| covers(&own, rule), name, excess);
        // Of a rule that is too wide, the part that the ceiling has is kept.
        let parts = own.iter().filter(|rule| covers(rules, rule) && !covers(&allow, rule));
        allow.extend(parts.cloned().collect::<Vec<_>>());
        (network.allow, network.host_ports) = (allow, Vec::new());
    }
    network.deny.extend(wish.deny.iter().cloned());
}

/// The `wasm` tier runs no commands, so a client cannot move up to it.
fn wall(tier: Tier) -> u8 {
    if tier == Tier::Wasm { 0 } else { tier.strength() }
}

/// Says whether the limit was lowered.
fn lower<T: Ord + Copy>(
    what: &str,
    limit: &mut Option<T>,
    asked: Option<T>,
    excess: Excess<'_>,
) -> bool {
    let Some(asked) = asked.filter(|asked| Some(*asked) != *limit) else { return false };
    if limit.is_some_and(|own| asked > own) {
        excess(format!("{what} is above the policy's limit; ask for less, or leave it out"));
        return false;
    }
    *limit = Some(asked);
    true
}

fn only<'a, T: Clone + 'a>(
    asked: impl IntoIterator<Item = &'a T>,
    granted: impl Fn(&T) -> bool,
    name: impl Fn(&T) -> String,
    excess: Excess<'_>,
) -> Vec<T> {
    let (kept, refused): (Vec<_>, Vec<_>) = asked.into_iter().cloned().partition(granted);
    refused.iter().for_each(|it| excess(format!("the policy has no {}", name(it))));
    kept
}

/// Whether `rules` allow all that `asked` does. Addresses count only as they are written, since a
/// rule for one loopback address opens a port of the host's that a wider rule does not.
pub fn covers(rules: &[HostRule], asked: &HostRule) -> bool {
    let has_hosts = |own: &&HostRule| match asked.pattern {
        HostPattern::Addresses(net) if net.addr().is_loopback() => *own == asked,
        HostPattern::Addresses(_) => own.pattern == asked.pattern,
        _ => includes(&own.pattern, &asked.pattern),
    };
    let open: Vec<_> = rules.iter().filter(has_hosts).flat_map(HostRule::allowed_ports).collect();
    let is_open =
        |(first, last): &(u16, u16)| open.iter().any(|(low, high)| low <= first && last <= high);
    asked.allowed_ports().iter().all(is_open)
}

/// Whether `inner` is granted nothing that `outer` is not.
pub fn is_within(inner: &Plan, outer: &Plan) -> bool {
    fn at_most<T: Ord>(inner: Option<T>, outer: Option<T>) -> bool {
        outer.is_none() || inner.is_some() && inner <= outer
    }
    fn among<T: PartialEq>(inner: &[T], outer: &[T]) -> bool {
        inner.iter().all(|it| outer.contains(it))
    }
    let (limits, most) = (&inner.limits, &outer.limits);
    let (network, widest) = (&inner.network, &outer.network);
    let same_secret = |it: &Secret, own: &Secret| {
        (&it.name, &it.source) == (&own.name, &own.source)
            && it.hosts.iter().all(|host| covers(&own.hosts, host))
    };
    let same_login = |it: &Login, own: &Login| {
        it.name == own.name
            && it.hosts.iter().all(|host| covers(&own.hosts, host))
            && among(&it.readable, &own.readable)
            && it.save <= own.save
    };
    let files = inner.mounts.iter().all(|it| {
        let fits = |access| access == Access::ReadWrite || it.access == access;
        outer.mounts.iter().any(|own| own.source == it.source && fits(own.access))
    });
    let workspace = inner.workspace.as_ref().is_none_or(|it| {
        let fits = |mode| mode == bulkhead_plan::WorkspaceMode::ReadWrite || it.mode == mode;
        outer.workspace.as_ref().is_some_and(|own| own.path == it.path && fits(own.mode))
            && among(&outer.hide, &inner.hide)
    });
    let hosts = !network.reaches_out()
        || network.allow.iter().all(|rule| covers(&widest.allow, rule))
            && among(&widest.deny, &network.deny)
            && among(&widest.rules, &network.rules)
            && among(&widest.private, &network.private)
            && among(&network.resolve, &widest.resolve)
            && among(&network.host_ports, &widest.host_ports)
            && (network.unlisted == Default::default() || network.unlisted == widest.unlisted);
    (wall(inner.tier) >= wall(outer.tier) || (inner.tier, outer.tier) == (Tier::Wasm, Tier::Native))
        && at_most(limits.memory, most.memory)
        && at_most(limits.millicpus, most.millicpus)
        && at_most(limits.pids, most.pids)
        && at_most(limits.disk, most.disk)
        && (files && workspace && hosts && among(&inner.volumes, &outer.volumes))
        && among(&network.publish, &widest.publish)
        && network.secrets.iter().all(|it| widest.secrets.iter().any(|own| same_secret(it, own)))
        && network.logins.iter().all(|it| widest.logins.iter().any(|own| same_login(it, own)))
        && (among(&inner.gpu, &outer.gpu) || outer.gpu.iter().any(|it| it == "all"))
        && inner.tools.is_subset(&outer.tools)
        && Tool::ALL.iter().all(|tool| !inner.offers(*tool) || outer.offers(*tool))
        && (inner.tracing <= outer.tracing && inner.toolchains <= outer.toolchains)
        && inner.require.is_superset(&outer.require)
}
