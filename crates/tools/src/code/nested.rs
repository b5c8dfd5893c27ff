//! What a sandboxed agent asks for over its socket. A helper outside starts a sibling that has at
//! most the agent's grants, for its code or for a [sub-agent](crate::agent).

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_plan::host::HostRule;
use bulkhead_plan::limits::Controller;
use bulkhead_plan::{Network, Plan, Tier, Tool, Workspace, WorkspaceMode};
use bulkhead_policy::ceiling::covers;
use bulkhead_runtime::Options;
use bulkhead_runtime::nest::{self, Commission};
use serde::{Deserialize, Serialize};

use super::relay::Shared;
use super::{Context, Interpreter, Interrupter, default_tier};
use crate::agent::{self, Agent};
use crate::error::{Result, Step, refused, shown};
use crate::wire::{self, Reply};

/// All that an agent can say about its sibling. The default grants nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Ask {
    /// What runs the code.
    pub interpreter: Interpreter,
    /// The tier, if not the default for the language.
    pub tier: Option<Tier>,
    /// A lower limit than the agent's, in bytes.
    pub memory: Option<u64>,
    /// A lower CPU quota.
    pub millicpus: Option<u32>,
    /// A lower limit on processes.
    pub pids: Option<u32>,
    /// Variables. None of the agent's is passed on unless it is here.
    pub env: BTreeMap<String, OsString>,
    /// The agent's workspace, with at most the agent's access.
    pub workspace: Option<WorkspaceMode>,
    /// The folder that the agent means by that, if it names one. It must be the whole workspace.
    pub workspace_path: Option<PathBuf>,
    /// Hosts that the agent's rules cover.
    pub allow: Vec<HostRule>,
    /// Further exceptions.
    pub deny: Vec<HostRule>,
    /// The names of the agent's secrets, for which the sibling gets handles of its own.
    pub secrets: Vec<String>,
    /// Makes it a request for a sub-agent, which has no interpreter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
}

impl Ask {
    /// A sibling with no grant, within the agent's limits.
    pub fn new(interpreter: Interpreter) -> Self {
        let (tier, memory, millicpus, pids, env, workspace, allow, deny, secrets) =
            Default::default();
        Self {
            interpreter,
            tier,
            memory,
            millicpus,
            pids,
            env,
            workspace,
            workspace_path: None,
            allow,
            deny,
            secrets,
            agent: None,
        }
    }
}

/// Whether this process is in a sandbox whose policy grants `run_code` or `subagents`.
pub fn is_granted() -> bool {
    Path::new(nest::SOCKET).exists()
}

/// Starts a context in a sibling of the sandbox that this process is in.
pub fn start(ask: &Ask) -> Result<Context> {
    Context::join(send(ask)?)
}

pub(crate) fn send(ask: &Ask) -> Result<UnixStream> {
    let stream = UnixStream::connect(nest::SOCKET).step("reach the supervisor")?;
    // A supervisor that refuses at once has left its reason.
    _ = wire::send(&stream, ask);
    Ok(stream)
}

/// The helper. Its standard input is the agent's connection.
pub(crate) fn main() -> ExitCode {
    let Ok(stream) = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else {
        return ExitCode::FAILURE;
    };
    let failure = serve(&stream).err();
    failure.iter().for_each(|error| _ = wire::send(&stream, &Reply::Failed(error.to_string())));
    ExitCode::from(u8::from(failure.is_some()))
}

fn serve(stream: &UnixStream) -> Result<()> {
    // From here on, even the reading of the request counts against the agent's limits.
    let (mut commission, mut caller) = (Commission::accept()?, BufReader::new(stream));
    let ask: Ask = wire::receive(&mut caller)
        .or_else(|cause| refused(format!("a bad request: {}", shown(&cause.to_string()))))?;
    let tool = if ask.agent.is_some() { Tool::Subagents } else { Tool::RunCode };
    let plan = admit(&mut commission, &ask, tool)
        .inspect_err(|error| commission.refuse(tool, &error.to_string()))?;
    if let Some(wanted) = &ask.agent {
        return agent::serve(commission, plan, wanted, stream);
    }
    let start = || Context::start(&plan, &ask.interpreter, &commission.options());
    Shared::new(nest::as_first_victim(start)??, None).serve(caller, Interrupter::hang_up, || {});
    Ok(())
}

fn admit(commission: &mut Commission, ask: &Ask, tool: Tool) -> Result<Plan> {
    if !commission.plan.tools.contains(&tool) {
        let name = tool.name();
        return refused(format!("this sandbox is not granted `{name}`; it needs --tool {name}"));
    }
    if !ask.allow.is_empty() || !ask.secrets.is_empty() {
        commission.refresh_rules()?;
    }
    let mut plan = match &ask.agent {
        Some(wanted) => agent::narrow(&commission.plan, ask, wanted)?,
        None => narrow(&commission.plan, ask, &commission.options())?,
    };
    commission.announce(tool, ask.agent.as_ref().and_then(|it| it.label.as_deref()))?;
    (plan.name, plan.parent) = (Some(commission.name.clone()), Some(commission.parent.clone()));
    Ok(plan)
}

/// The sibling's plan. It is built up from nothing, so a new kind of grant is never inherited.
pub(crate) fn narrow(agent: &Plan, ask: &Ask, options: &Options) -> Result<Plan> {
    let mut plan = Plan::new(agent.profile);
    (plan.min_tier, plan.offered) = (agent.min_tier, Some(Default::default()));
    let language = ask.interpreter.language;
    plan.tier = ask.tier.unwrap_or_else(|| default_tier(language, &plan, options));
    if !matches!(plan.tier, Tier::Wasm | Tier::Native | Tier::Gvisor | Tier::Microvm) {
        return refused(format!(
            "the {} tier is a weaker wall than this sandbox's",
            plan.tier.name()
        ));
    }
    if plan.tier != Tier::Wasm {
        plan.image.clone_from(&agent.image);
    }
    (plan.toolchains, plan.require) = (agent.toolchains, agent.require.clone());
    plan.policy_files.clone_from(&agent.policy_files);
    if let Some(name) = ask.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
        return refused(format!("`{}` is not a variable's name", shown(name)));
    }
    plan.env.clone_from(&ask.env);

    // The sibling's cgroups are within the agent's, whose quota and disk rates then bind it.
    let (limits, own) = (&mut plan.limits, &agent.limits);
    limits.memory = lower("memory", ask.memory, own.memory)?.or(own.memory);
    limits.pids = lower("pids", ask.pids, own.pids)?.or(own.pids);
    limits.millicpus = lower("cpus", ask.millicpus, own.millicpus)?;
    limits.tmpfs = Some(limits.tmpfs_bytes().min(own.tmpfs_bytes()));
    (limits.reveal, limits.disk) = (own.reveal, own.disk);
    let asked = [
        (Controller::Memory, ask.memory.is_some()),
        (Controller::Cpu, ask.millicpus.is_some()),
        (Controller::Pids, ask.pids.is_some()),
    ];
    limits
        .required
        .extend(asked.into_iter().filter_map(|(controller, set)| set.then_some(controller)));

    if let Some(mode) = ask.workspace {
        let fix = if ask.agent.is_some() { "add --workspace-mode none" } else { "use --input" };
        let workspace = workspace(agent, mode, ask.workspace_path.as_deref());
        plan.workspace = Some(workspace.or_else(|why| refused(format!("{why}; {fix}")))?);
        plan.hide.clone_from(&agent.hide);
    }
    plan.network = network(&agent.network, ask)?;
    Ok(plan)
}

fn lower<T: Ord + Copy>(flag: &str, asked: Option<T>, own: Option<T>) -> Result<Option<T>> {
    match asked.zip(own) {
        Some((asked, own)) if asked > own => {
            refused(format!("--{flag} is above this sandbox's own limit"))
        }
        _ => Ok(asked),
    }
}

fn workspace(agent: &Plan, mode: WorkspaceMode, path: Option<&Path>) -> Result<Workspace, String> {
    use WorkspaceMode::{ReadOnly, ReadWrite};
    let mut workspace =
        agent.workspace.clone().ok_or("this sandbox has no workspace to pass on")?;
    // A mount may hide part of the workspace, or let the agent put a link in its place.
    let overlaps =
        |path: &Path| path.starts_with(&workspace.path) || workspace.path.starts_with(path);
    let mounts = agent.mounts.iter().flat_map(|mount| [&mount.source, &mount.target]);
    if mounts.chain(agent.volumes.iter().map(|volume| &volume.target)).any(|it| overlaps(it)) {
        return Err("a mount overlaps the workspace, so it cannot be passed on".into());
    }
    if !matches!((workspace.mode, mode), (ReadWrite, ReadWrite | ReadOnly) | (ReadOnly, ReadOnly)) {
        return Err(
            "that is more than this sandbox may do to its workspace, or it is under review".into(),
        );
    }
    if path.is_some_and(|path| path != workspace.path) {
        let whole = shown(&workspace.path.to_string_lossy());
        return Err(format!("only the whole workspace can be passed on, as --workspace {whole}"));
    }
    workspace.mode = mode;
    Ok(workspace)
}

fn network(own: &Network, ask: &Ask) -> Result<Network> {
    let mut network = Network::default();
    network.allow.clone_from(&ask.allow);
    for name in &ask.secrets {
        let Some(secret) = own.secrets.iter().find(|secret| secret.name == *name) else {
            return refused(format!("this sandbox has no secret {}", shown(name)));
        };
        network.allow.extend(secret.hosts.iter().cloned());
        network.secrets.push(secret.clone());
    }
    if network.allow.is_empty() {
        return Ok(network);
    }
    // A sibling's gateway would not know that the agent has reached a private host.
    if !own.private.is_empty() {
        return refused("a sandbox with private hosts cannot pass any host on");
    }
    if let Some(rule) = network.allow.iter().find(|rule| !covers(&own.allow, rule)) {
        return refused(format!("this sandbox has no rule for {rule}, so it cannot pass that on"));
    }
    network.deny = [&*own.deny, &*ask.deny].concat();
    (network.resolve, network.ca, network.rules) =
        (own.resolve.clone(), own.ca.clone(), own.rules.clone());
    (network.inspect_all, network.ignore_proxy) = (own.inspect_all, own.ignore_proxy);
    (network.record_queries, network.record_bodies) = (own.record_queries, own.record_bodies);
    Ok(network)
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::code::Language;
    use bulkhead_plan::secret::Secret;
    use bulkhead_plan::{Access, Mount, Profile};

    use super::*;

    fn rules(text: &str) -> Vec<HostRule> {
        text.split(' ').map(|rule| rule.parse().unwrap()).collect()
    }

    fn agent() -> Plan {
        let mut plan = Plan::new(Profile::Agent);
        plan.workspace = Some(Workspace::new("/project", WorkspaceMode::ReadOnly));
        plan.mounts.push(Mount::new("/data", "/data", Access::ReadWrite));
        plan.env.insert("TOKEN".into(), "x".into());
        plan.tools.insert(Tool::RunCode);
        plan.network.allow = rules("a.test *.b.test");
        plan.network.deny = rules("no.b.test");
        plan.network.host_ports.push(5432);
        plan.network.secrets.push(Secret::new("KEY"));
        plan
    }

    fn asking(agent: &Plan, change: impl FnOnce(&mut Ask)) -> Result<Plan> {
        let mut ask = Ask::new(Interpreter::new(Language::Python));
        change(&mut ask);
        narrow(agent, &ask, &Options::default())
    }

    #[test]
    fn a_sibling_inherits_no_grant() {
        let plan = asking(&agent(), |_| {}).unwrap();
        assert_eq!((plan.workspace, plan.network), (None, Network::default()));
        assert!(plan.mounts.is_empty() && plan.env.is_empty() && plan.tools.is_empty());
        assert_eq!(plan.limits.memory, agent().limits.memory);
    }

    #[test]
    fn a_sibling_gets_part_of_the_agents_grants_with_their_exceptions() {
        let plan = asking(&agent(), |ask| {
            ask.allow = rules("a.test:443 inner.b.test");
            (ask.workspace, ask.memory) = (Some(WorkspaceMode::ReadOnly), Some(1 << 20));
        });
        let plan = plan.unwrap();
        assert_eq!((plan.network.deny, plan.limits.memory), (rules("no.b.test"), Some(1 << 20)));
        assert_eq!((plan.workspace, plan.network.secrets), (agent().workspace, vec![]));
    }

    #[test]
    fn more_than_the_agent_has_is_refused() {
        let asks: [fn(&mut Ask); 10] = [
            |ask| ask.allow = rules("c.test"),
            |ask| ask.allow = rules("a.test:22"),
            |ask| ask.allow = rules("a.test:80-443"),
            |ask| ask.allow = rules("*.a.test"),
            |ask| ask.allow = rules("b.test"),
            |ask| ask.secrets.push("OTHER".into()),
            |ask| ask.workspace = Some(WorkspaceMode::ReadWrite),
            |ask| ask.memory = Some(1 << 40),
            |ask| ask.millicpus = Some(1000),
            |ask| ask.tier = Some(Tier::Process),
        ];
        for (index, ask) in asks.into_iter().enumerate() {
            assert!(asking(&agent(), ask).is_err(), "{index}");
        }
    }

    #[test]
    fn what_a_sibling_could_not_keep_to_is_not_passed_on() {
        type Case = (fn(&mut Plan), fn(&mut Ask));
        let cases: [Case; 2] = [
            (|it| it.network.private = rules("a.test"), |ask| ask.allow = rules("*.b.test")),
            (
                |it| it.mounts[0].target = "/project/sub".into(),
                |ask| ask.workspace = Some(WorkspaceMode::ReadOnly),
            ),
        ];
        for (restrict, ask) in cases {
            let mut agent = agent();
            assert!(asking(&agent, ask).is_ok());
            restrict(&mut agent);
            assert!(asking(&agent, ask).is_err());
        }
    }
}
