//! Fixes for a pod's containers. They go on the container, where they win over the pod's settings.

use serde_json::json;

use super::draft::Draft;
use super::edit::Change;
use crate::rules::docker_socket;
use crate::tree::{Step, below};
use crate::workload::{Fact, Seccomp};

pub(super) fn draft(draft: &mut Draft<'_, '_>, rule: &str) {
    let workload = draft.workload;
    match rule {
        "non-root" => {
            let (uid, gid) = draft.desk.choices.user;
            draft.set("securityContext.runAsNonRoot", true);
            draft.set("securityContext.runAsUser", uid);
            draft.set("securityContext.runAsGroup", gid);
        }
        "cap-drop" => {
            draft.remove_risky_capabilities();
            if !workload.capabilities.kept().is_empty() {
                draft.append("securityContext.capabilities.drop", "ALL");
            }
        }
        "no-new-privileges" if !must_escalate(draft) => {
            draft.set("securityContext.allowPrivilegeEscalation", false)
        }
        "read-only-root" => read_only(draft),
        // A `Localhost` profile would stop the pod on every node that lacks its file.
        "seccomp" if matches!(workload.seccomp, Fact::Unset | Fact::Is(Seccomp::Unconfined, _)) => {
            draft.set("securityContext.seccompProfile.type", "RuntimeDefault");
        }
        "docker-socket" => sockets(draft),
        "limits" => {
            if workload.memory.is_unset() {
                draft.set("resources.limits.memory", format!("{}Mi", draft.memory()));
            }
            if workload.cpus.is_unset() {
                draft.set("resources.limits.cpu", format!("{}m", (draft.cpus() * 1000.0).round()));
            }
        }
        "privileged" => _ = draft.replace(workload.privileged_at(), false),
        "host-namespaces" => {
            draft.shared_namespaces().for_each(|(_, place)| _ = draft.replace(Some(place), false))
        }
        "apparmor" if workload.apparmor.value().is_some_and(|name| name == "unconfined") => {
            let place = workload.apparmor.place();
            let is_field = place.is_some_and(|place| {
                draft
                    .paths(place)
                    .iter()
                    .any(|path| matches!(path.last(), Some(Step::Key(key)) if &**key == "type"))
            });
            draft.replace(place, if is_field { "RuntimeDefault" } else { "runtime/default" });
        }
        _ => {}
    }
}

/// The API server refuses `allowPrivilegeEscalation: false` beside these, and a waiver keeps them.
fn must_escalate(draft: &Draft<'_, '_>) -> bool {
    let workload = draft.workload;
    let waived = |rule| workload.waivers.iter().any(|waiver| waiver.rule == rule);
    workload.privileged.is_true() && waived("privileged")
        || workload.capabilities.may_hold("SYS_ADMIN") && waived("cap-drop")
}

fn read_only(draft: &mut Draft<'_, '_>) {
    draft.set("securityContext.readOnlyRootFilesystem", true);
    let path = &draft.workload.home.path;
    let volumes = below(&path[..path.len() - 2], "volumes");
    let owner: String =
        draft.workload.subject.rsplit(' ').next().unwrap_or_default().chars().take(40).collect();
    for folder in draft.scratch() {
        let name = format!("{owner}-scratch{}", folder.replace('/', "-"));
        draft.append("volumeMounts", json!({"name": name, "mountPath": folder}));
        let volume = json!({"name": name, "emptyDir": {"medium": "Memory"}});
        draft.edit(volumes.clone(), Change::Append(volume.into()));
    }
}

fn sockets(draft: &mut Draft<'_, '_>) {
    let (Some(container), Some(tree)) =
        (draft.desk.home(draft.workload), draft.desk.tree(&draft.workload.place.file))
    else {
        return;
    };
    let path = &draft.workload.home.path;
    let volumes = below(&path[..path.len() - 2], "volumes");
    let defined = volumes.iter().try_fold(&*tree, super::edit::child);
    for socket in draft.sockets() {
        let mut mounts = container.one_or_more("volumeMounts").iter();
        let Some(mount) = mounts.find(|mount| mount.str("mountPath") == Some(&socket.target))
        else {
            continue;
        };
        let item = |list: &[Step], node: &crate::tree::Node| {
            [list, &[Step::Item(Box::new(node.clone()))]].concat()
        };
        draft.edit(item(&below(path, "volumeMounts"), mount), Change::Remove);
        let volume =
            defined.and_then(|all| all.children().find(|own| own.str("name") == mount.str("name")));
        if let Some(volume) =
            volume.filter(|own| own.str("hostPath.path").is_some_and(docker_socket::names_a_socket))
        {
            draft.edit(item(&volumes, volume), Change::Remove);
        }
    }
}
