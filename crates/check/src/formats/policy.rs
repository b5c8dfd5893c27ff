//! Bulkhead's own policies, by the plan that they make.

use std::ffi::OsString;

use bulkhead_plan::host::HostPattern;
use bulkhead_plan::network::Unlisted;
use bulkhead_plan::{Access, Layer, Network, Tier, WorkspaceMode};
use bulkhead_policy::{Caller, Flags, PolicyFile, Resolved};

use crate::error::{Error, Result};
use crate::files::Files;
use crate::source::Source;
use crate::text::{Place, Text, unset};
use crate::workload::{
    Capabilities, Egress, Fact, Format, MountSource, Seccomp, User, Variable, Workload,
};

/// Stands for a variable that a mount needs and the caller lacks.
const MISSING: &str = "/bulkhead-unset/";

pub(super) fn read(source: &Source, files: &Files) -> Result<Workload> {
    let Resolved { plan, passed, .. } = resolve(source, files)?;
    let top = source.place(0..0);
    let at = |word: &str| line_with(source, word);
    let mut workload = Workload::new(Format::Policy, "policy".into(), &top);
    workload.user = Fact::Is(User::Id(bulkhead_jail::UID.into()), top.clone());
    workload.capabilities = Capabilities::exactly(&[], &top);
    workload.no_new_privileges = Fact::Is(true, top.clone());
    workload.read_only = Fact::Is(true, top.clone());
    workload.seccomp =
        Fact::Is(Seccomp::Allows(Vec::from_iter(plan.tracing.then_some("ptrace"))), at("tracing"));
    if plan.require.contains(&Layer::Apparmor) {
        workload.apparmor = Fact::Is("bulkhead".into(), at("apparmor"));
    }
    if plan.tier == Tier::Process {
        workload.namespaces.push(("PID", Fact::Is(true, at("tier"))));
    }
    workload.runtime = Fact::Is(plan.tier.name().into(), at("tier"));
    workload.egress = Fact::Is(egress(&plan.network), at("allow"));
    let limit =
        |amount: Option<f64>, key| amount.map_or(Fact::Unset, |amount| Fact::Is(amount, at(key)));
    workload.memory = limit(plan.limits.memory.map(|bytes| bytes as f64), "memory");
    workload.cpus = limit(plan.limits.millicpus.map(|millis| f64::from(millis) / 1000.0), "cpus");
    workload.pids = limit(plan.limits.pids.map(f64::from), "pids");
    if let Some(workspace) = &plan.workspace {
        let path = workspace.path.to_string_lossy();
        workload.mount(
            MountSource::Host(path.to_string()),
            &path,
            workspace.mode != WorkspaceMode::ReadWrite,
            &at("path"),
        );
    }
    for mount in &plan.mounts {
        let path = mount.source.to_string_lossy();
        let name = mount.source.file_name().map_or("mounts".into(), |name| name.to_string_lossy());
        let source =
            MountSource::Host(path.strip_prefix(MISSING).map_or_else(|| path.to_string(), unset));
        workload.mount(
            source,
            &mount.target.to_string_lossy(),
            mount.access == Access::ReadOnly,
            &at(&name),
        );
    }
    for (name, value) in plan.env.iter().filter(|(name, _)| !passed.contains(*name)) {
        workload.variables.push(Variable::new(
            &name.as_str().into(),
            Text::new(&value.to_string_lossy(), &at(name)),
        ));
    }
    Ok(workload)
}

fn resolve(source: &Source, files: &Files) -> Result<Resolved> {
    let folder = files.key(&source.folder());
    let variable = |name: &str| {
        Some(OsString::from(
            files.variables.get(name).cloned().unwrap_or_else(|| format!("{MISSING}{name}")),
        ))
    };
    let resolved = PolicyFile::parse(&source.name, source.text.as_bytes()).and_then(|file| {
        bulkhead_policy::resolve(
            Some(&file.of_project(&folder)),
            &Flags::default(),
            &Caller::new(&folder, &variable),
        )
    });
    resolved.map_err(|error| {
        // Its second line quotes the file's, which may hold a secret.
        let shown = error.to_string();
        let first = shown.lines().next().unwrap_or_default();
        let message = first
            .strip_prefix(&*source.name)
            .and_then(|rest| rest.split_once(": "))
            .map_or(first, |(_, message)| message);
        Error {
            line: error.line().map(|line| line as u32),
            ..Error::in_file(&source.name, message)
        }
    })
}

/// A plan has no places, so this is the first line that has `word` outside a comment.
fn line_with(source: &Source, word: &str) -> Place {
    let mut found = source.text.match_indices(word).map(|(at, _)| at).take(64);
    let at =
        found.find(|at| !source.text[source.line_at(*at).start..*at].contains('#')).unwrap_or(0);
    source.place(at..at)
}

fn egress(network: &Network) -> Egress {
    let prefixes = network.allow.iter().filter_map(|rule| match &rule.pattern {
        HostPattern::Addresses(block) => Some(block.prefix_len()),
        _ => None,
    });
    if network.unlisted == Unlisted::AllowPublic || prefixes.min().is_some_and(|bits| bits < 8) {
        Egress::Open("it may reach every public host".into())
    } else if network.allow.is_empty() && network.unlisted == Unlisted::Refuse {
        Egress::Restricted("it has no network".into())
    } else {
        Egress::Restricted("the gateway lets through only what is allowed".into())
    }
}
