//! Sub-agents: commands that a sandbox runs in sandboxes of their own, with part of its grants.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use bulkhead_plan::code::Language;
use bulkhead_plan::report::Report;
use bulkhead_plan::{Network, Plan, Tier, Tool, check_name};
use bulkhead_policy::ceiling::covers;
use bulkhead_runtime::nest::{self, Commission};
use bulkhead_runtime::rules::{self, Change};
use bulkhead_runtime::{Command, Options, Sandbox};
use bulkhead_sys::signal::with_all_blocked;
use serde::{Deserialize, Serialize};

use crate::code::About;
use crate::code::nested::{self, Ask};
use crate::error::{Result, Step, refused, shown};
use crate::wire::{self, Reply};

/// How soon a host that its parent loses is lost to a sub-agent.
const FOLLOWING: Duration = Duration::from_millis(500);
const MAX_LABEL: usize = 32;

/// What an [`Ask`] for a sub-agent can say besides. The default grants nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Agent {
    /// A part of its name.
    pub label: Option<String>,
    /// Where the caller is. The command starts there if it gets a workspace that holds this.
    pub here: Option<PathBuf>,
    /// Whether `here` is its workspace if that is the parent's, with the parent's access. It is
    /// for an [`Ask`] that names no workspace.
    pub default_workspace: bool,
    /// Its access list, out of the parent's.
    pub tools: BTreeSet<Tool>,
    /// Ports on the host's loopback, out of the parent's.
    pub host_ports: Vec<u16>,
    /// Whether its processes may trace each other, if the parent's may.
    pub tracing: bool,
}

/// Runs a command in a sub-agent of the sandbox that this process is in, and relays its streams.
/// `ask` needs an [`Ask::agent`].
pub fn run(ask: &Ask, command: &Command) -> Result<Report> {
    let stream = nested::send(ask)?;
    // Nothing follows the greeting until we ask, so this buffer can be dropped.
    match wire::receive(&mut BufReader::new(&stream)).step("start a sub-agent")? {
        Reply::Ready(_) => Ok(nest::run_through(stream, command)?),
        Reply::Failed(why) => refused(why),
        _ => refused("the supervisor is not this version of Bulkhead"),
    }
}

/// The sub-agent's plan: a sibling's, and what only a sub-agent can have.
pub(crate) fn narrow(parent: &Plan, ask: &Ask, wanted: &Agent) -> Result<Plan> {
    let mut ask = ask.clone();
    if *ask.tier.get_or_insert(parent.tier) == Tier::Wasm {
        return refused("the wasm tier runs no commands; use `bulkhead code`");
    }
    if let Some(label) = &wanted.label
        && (label.len() > MAX_LABEL || check_name(label).is_err())
    {
        return refused(format!(
            "a sub-agent's --name is up to {MAX_LABEL} letters, digits, `.`, `_` and `-`"
        ));
    }
    if let Some((own, here)) = parent.workspace.as_ref().zip(wanted.here.as_ref())
        && wanted.default_workspace
        && (ask.workspace_path.is_some() || here.starts_with(&own.path))
    {
        ask.workspace = Some(own.mode);
        ask.workspace_path.get_or_insert(here.clone());
    } else if wanted.default_workspace && ask.workspace_path.is_none() {
        ask.workspace = None;
    }
    let mut plan = nested::narrow(parent, &ask, &Options::default())?;
    plan.limits.millicpus = plan.limits.millicpus.or(parent.limits.millicpus);

    for tool in &wanted.tools {
        plan.grant_tool(*tool);
        if !parent.offers(*tool) || !plan.tools.is_subset(&parent.tools) {
            return refused(format!("this sandbox has no tool `{}` to pass on", tool.name()));
        }
    }
    let own = &parent.network;
    if let Some(port) = wanted.host_ports.iter().find(|port| !own.host_ports.contains(port)) {
        return refused(format!("this sandbox has no --host-port {port} to pass on"));
    }
    if !wanted.host_ports.is_empty() {
        if !own.private.is_empty() {
            return refused("a sandbox with private hosts cannot pass any host on");
        }
        plan.network.host_ports =
            BTreeSet::from_iter(&wanted.host_ports).into_iter().copied().collect();
        (plan.network.deny, plan.network.rules) =
            ([&*own.deny, &*ask.deny].concat(), own.rules.clone());
    }
    if wanted.tracing && !parent.tracing {
        return refused("this sandbox has no --allow-tracing to pass on");
    }
    plan.tracing = wanted.tracing;
    Ok(plan)
}

/// The helper's work. An error is one from before the greeting.
pub(crate) fn serve(
    commission: Commission,
    plan: Plan,
    wanted: &Agent,
    caller: &UnixStream,
) -> Result<()> {
    let sandbox = nest::as_first_victim(|| Sandbox::start_with(&plan, &commission.options()))??;
    let copy = || caller.try_clone().step("copy a socket");
    let (watched, served) = (copy()?, copy()?);
    let log = sandbox.audit_log().and_then(bulkhead_audit::Entry::at);
    // The caller's end may be held by a process that outlives the parent, even the sub-agent's own.
    let watch = move || {
        follow(commission, plan.network, log.as_ref());
        _ = watched.shutdown(Shutdown::Both);
    };
    with_all_blocked(|| thread::Builder::new().spawn(watch)).step("start a thread")?;

    let top = plan.workspace.map(|workspace| workspace.path);
    let folder =
        top.map(|top| wanted.here.clone().filter(|it| it.starts_with(&top)).unwrap_or(top));
    let about = About::new(shown(sandbox.name()), plan.tier, Language::Bash);
    wire::send(caller, &Reply::Ready(about)).step("answer")?;
    nest::run_for(served, sandbox, folder.as_deref());
    Ok(())
}

/// Keeps a sub-agent's hosts within its parent's. Returns when the sub-agent must end.
fn follow(mut parent: Commission, mut own: Network, log: Option<&bulkhead_audit::Entry>) {
    let patience = if own.reaches_out() { FOLLOWING } else { Duration::MAX };
    while !parent.is_orphaned(patience) {
        // A parent that is suspended does not answer, and its rules cannot change either.
        let changes = parent.refresh_rules().map(|()| lost(&parent.plan.network, &own));
        let Some(changes) = changes.ok().filter(|it| !it.is_empty()) else { continue };
        match log.map(|log| rules::change(log, &changes)) {
            Some(Ok(now)) => (own.allow, own.deny) = (now.allow, now.deny),
            _ => return,
        }
    }
}

/// What takes from `own` the hosts that `parent` no longer has.
fn lost(parent: &Network, own: &Network) -> Vec<Change> {
    let denied = parent.deny.iter().filter(|rule| !own.deny.contains(rule));
    let gone = own.allow.iter().filter(|rule| !covers(&parent.allow, rule));
    let mut changes = Vec::new();
    for change in denied.cloned().map(Change::Deny).chain(gone.cloned().map(Change::RemoveAllow)) {
        changes.extend((!changes.contains(&change)).then_some(change));
    }
    changes
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::host::HostRule;
    use bulkhead_plan::secret::Secret;
    use bulkhead_plan::{Access, Mount, Profile, Workspace, WorkspaceMode};
    use bulkhead_policy::ceiling::is_within;
    use proptest::option::weighted;
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};
    use proptest::strategy::ValueTree;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::code::Interpreter;

    const HOSTS: [&str; 7] =
        ["a.test", "a.test:443", "a.test:22", "*.b.test", "c.b.test", "192.0.2.0/24", "192.0.2.1"];
    const MODES: [WorkspaceMode; 3] =
        [WorkspaceMode::ReadWrite, WorkspaceMode::ReadOnly, WorkspaceMode::Review];

    fn hosts(most: usize) -> impl Strategy<Value = Vec<HostRule>> {
        subsequence(HOSTS.map(|rule| rule.parse().unwrap()).to_vec(), 0..=most)
    }

    fn parents() -> impl Strategy<Value = Plan> {
        let limits = [(); 3].map(|()| weighted(0.7, 2..5_u32));
        let files = (weighted(0.8, select(&MODES[..])), weighted(0.3, select(&["/p/x", "/q"][..])));
        let network = (hosts(7), hosts(2), weighted(0.1, hosts(1)), any::<[bool; 3]>());
        (limits, files, network, subsequence(Tool::ALL.to_vec(), 0..=7)).prop_map(
            |([memory, cpus, pids], (mode, mount), (allow, deny, private, has), tools)| {
                let mut plan = Plan::new(Profile::Agent);
                (plan.limits.memory, plan.limits.millicpus, plan.limits.pids) =
                    (memory.map(u64::from), cpus, pids);
                plan.workspace = mode.map(|mode| Workspace::new("/p", mode));
                plan.mounts.extend(mount.map(|at| Mount::new("/m", at, Access::ReadWrite)));
                plan.hide.push(".env".into());
                let mut secret = Secret::new("KEY");
                secret.hosts.extend(allow.first().cloned());
                plan.network.secrets.extend(has[0].then_some(secret));
                plan.network.host_ports.extend(has[1].then_some(5432));
                (plan.network.allow, plan.network.deny) = (allow, deny);
                (plan.network.private, plan.tracing) = (private.unwrap_or_default(), has[2]);
                tools.into_iter().chain([Tool::Subagents]).for_each(|tool| plan.grant_tool(tool));
                plan
            },
        )
    }

    fn asks() -> impl Strategy<Value = Ask> {
        let limits = [(); 3].map(|()| weighted(0.2, 1..5_u32));
        let place = || select(&["/p", "/p/sub", "/", "/m"][..]).prop_map(PathBuf::from);
        let files = (weighted(0.3, select(&MODES[..])), weighted(0.2, place()), place());
        let tier =
            weighted(0.2, select(&[Tier::Native, Tier::Gvisor, Tier::Process, Tier::Wasm][..]));
        let rest = (hosts(1), hosts(1), [(); 4].map(|()| proptest::bool::weighted(0.2)));
        (limits, files, tier, rest, subsequence(Tool::ALL.to_vec(), 0..=1)).prop_map(
            |([memory, cpus, pids], (mode, path, here), tier, (allow, deny, has), tools)| {
                let mut ask = Ask::new(Interpreter::new(Language::Bash));
                (ask.memory, ask.millicpus, ask.pids) = (memory.map(u64::from), cpus, pids);
                (ask.tier, ask.workspace, ask.workspace_path) = (tier, mode, path);
                (ask.allow, ask.deny) = (allow, deny);
                ask.secrets.extend(has[0].then(|| "KEY".into()));
                ask.agent = Some(Agent {
                    label: None,
                    here: Some(here),
                    default_workspace: has[1],
                    tools: tools.into_iter().collect(),
                    host_ports: Vec::from_iter(has[2].then_some(5432)),
                    tracing: has[3],
                });
                ask
            },
        )
    }

    /// By the rules themselves, and not by `covers`, which `is_within` shares with `narrow`.
    fn reached(plan: &Plan) -> BTreeSet<(&'static str, u16)> {
        let hosts = ["a.test", "b.test", "c.b.test", "d.b.test", "192.0.2.1", "192.0.2.2"];
        let all = hosts.into_iter().flat_map(|host| [22, 80, 443].map(|port| (host, port)));
        let is_open = |(host, port): &(&str, u16)| {
            let (host, Network { allow, deny, .. }) = (host.parse().unwrap(), &plan.network);
            allow.iter().any(|rule| rule.allows(&host, *port))
                && !deny.iter().any(|rule| rule.denies(&host, *port))
        };
        all.filter(is_open).collect()
    }

    #[test]
    fn whatever_is_asked_a_sub_agent_has_at_most_the_grants_of_all_above_it() {
        let (mut runner, mut granted) = (TestRunner::deterministic(), [0; 3]);
        let trees = (parents(), [asks(), asks(), asks()]);
        for _ in 0..4000 {
            let (top, asks) = trees.new_tree(&mut runner).unwrap().current();
            let mut above = vec![top];
            for ask in asks {
                let parent = &above[above.len() - 1];
                let Ok(child) = narrow(parent, &ask, ask.agent.as_ref().unwrap()) else { continue };
                assert!(above.iter().all(|it| is_within(&child, it)), "{child:#?}\n{above:#?}");
                assert!(reached(&child).is_subset(&reached(parent)), "{child:#?}\n{parent:#?}");
                granted[above.len() - 1] += 1;
                above.push(child);
            }
        }
        assert!(granted[0] > 500 && granted[1] > 50, "too few were granted: {granted:?}");
    }
}
