//! Finds settings that are each valid but cannot both be meant.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_plan::{Access, WorkspaceMode};

use crate::draft::{Draft, Given};
use crate::error::quote;
use crate::{Error, network};

pub(crate) fn all(draft: &Draft<'_>) -> Result<(), Error> {
    sizes_fit_in_memory(draft)?;
    hidden_files_have_a_workspace(draft)?;
    mounts_have_their_own_targets(draft)?;
    allowed_hosts_are_reachable(draft)?;
    unambiguous(draft, &draft.pins, "name and port", |pin| (pin.host.clone(), pin.port))?;
    unambiguous(draft, &draft.publish, "host port", |publish| publish.host_port)?;
    ports_lead_one_way(draft)
}

fn sizes_fit_in_memory(draft: &Draft<'_>) -> Result<(), Error> {
    let Some(memory) = draft.plan.limits.memory else { return Ok(()) };
    let mut parts = [draft.limits.memory_soft, draft.limits.tmpfs].into_iter().flatten();
    let Some((_, setting)) = parts.find(|(size, _)| *size > Some(memory)) else { return Ok(()) };
    let limit = match draft.limits.memory {
        Some((_, own)) => format!("{}, from {}", own.quoted(), draft.cite(own)),
        None => format!("{}M, from the profile", memory >> 20),
    };
    let problem = format!(
        "{} is part of memory and exceeds its limit ({limit}); lower it or raise --memory",
        setting.quoted()
    );
    Err(draft.blame(setting, &problem))
}

fn hidden_files_have_a_workspace(draft: &Draft<'_>) -> Result<(), Error> {
    let Some((None, mode)) = draft.mode else { return Ok(()) };
    // A flag may take away the workspace of a file that hides part of it, as long as no mount
    // brings those files back.
    let project = draft.workspace();
    let mounted = draft
        .mounts
        .iter()
        .any(|(mount, _)| mount.source.starts_with(project) || project.starts_with(&mount.source));
    let narrowed = mode.is_flag() && !mounted;
    match draft.hide.iter().find(|(_, setting)| setting.is_flag() || !narrowed) {
        Some((_, setting)) => Err(draft.blame(
            setting,
            &format!(
                "only workspace files can be hidden, and {} is `none`; use `ro` or drop the glob",
                draft.cite(mode)
            ),
        )),
        None => Ok(()),
    }
}

fn mounts_have_their_own_targets(draft: &Draft<'_>) -> Result<(), Error> {
    unambiguous(draft, &draft.mounts, "path inside", |mount| mount.target.clone())?;
    let Some(workspace) = &draft.plan.workspace else { return Ok(()) };
    for (mount, setting) in draft.mounts.iter().filter(|(m, _)| m.target == workspace.path) {
        let same_access = matches!(
            (mount.access, workspace.mode),
            (Access::ReadWrite, WorkspaceMode::ReadWrite)
                | (Access::ReadOnly, WorkspaceMode::ReadOnly)
        );
        if mount.source != workspace.path || !same_access {
            let target = quote(mount.target.display());
            let problem =
                format!("{target} is the workspace; set its access with --workspace-mode");
            return Err(draft.blame(setting, &problem));
        }
    }
    Ok(())
}

/// A deny may cut into a preset or a wildcard, and `--deny` may take back what the file allows.
/// Any other allow that opens nothing is a mistake.
fn allowed_hosts_are_reachable(draft: &Draft<'_>) -> Result<(), Error> {
    for flags in [false, true] {
        let denies = || draft.deny.iter().filter(move |(_, deny)| flags || !deny.is_flag());
        let denied: BTreeSet<_> = denies().flat_map(|(rules, _)| rules).collect();
        for (rules, allow) in draft.allow.iter().filter(|(_, allow)| allow.is_flag() == flags) {
            if !rules.iter().all(|rule| network::cancelled(rule, denied.iter().copied())) {
                continue;
            }
            let culprit = denies().find(|(denied, _)| {
                denied.iter().any(|deny| network::includes(&deny.pattern, &rules[0].pattern))
            });
            if let Some((_, deny)) = culprit {
                let problem = format!(
                    "{} opens nothing, because {} denies {} and a deny always wins; remove one",
                    allow.quoted(),
                    draft.cite(deny),
                    deny.quoted(),
                );
                return Err(draft.blame(allow, &problem));
            }
        }
    }
    Ok(())
}

fn ports_lead_one_way(draft: &Draft<'_>) -> Result<(), Error> {
    for (port, setting) in &draft.host_ports {
        if let Some((_, other)) = draft.publish.iter().find(|(publish, _)| publish.port == *port) {
            let problem = format!(
                "port {port} inside cannot both lead to the host and be published by {}",
                draft.cite(other)
            );
            return Err(draft.blame(setting, &problem));
        }
    }
    Ok(())
}

/// Refuses two items that differ and share an identity. Plain repeats are harmless.
fn unambiguous<T: PartialEq, K: Ord>(
    draft: &Draft<'_>,
    items: &[Given<'_, T>],
    what: &str,
    identity: impl Fn(&T) -> K,
) -> Result<(), Error> {
    let mut seen = BTreeMap::new();
    for (item, setting) in items {
        let (first, other) = *seen.entry(identity(item)).or_insert((item, setting));
        if first != item {
            let problem = format!(
                "{} has the same {what} as {} ({}); keep one",
                setting.quoted(),
                other.quoted(),
                draft.cite(other)
            );
            return Err(draft.blame(setting, &problem));
        }
    }
    Ok(())
}
