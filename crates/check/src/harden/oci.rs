//! Fixes for an OCI bundle.

use serde_json::json;

use super::draft::Draft;
use crate::export;
use crate::formats::oci::CAPABILITY_SETS;

pub(super) fn draft(draft: &mut Draft<'_, '_>, rule: &str) {
    let workload = draft.workload;
    let Some(config) = draft.desk.home(workload) else { return };
    match rule {
        // In a user namespace, another uid may not be mapped.
        "non-root" if config.get("linux.uidMappings").is_none() => {
            let (uid, gid) = draft.desk.choices.user;
            draft.set("process.user.uid", uid);
            draft.set("process.user.gid", gid);
        }
        "cap-drop" if config.get("process.capabilities").is_none() => {
            CAPABILITY_SETS
                .iter()
                .for_each(|set| draft.set(&format!("process.capabilities.{set}"), json!([])));
        }
        "cap-drop" => draft.remove_risky_capabilities(),
        "no-new-privileges" => draft.set("process.noNewPrivileges", true),
        "read-only-root" => {
            draft.set("root.readonly", true);
            // A later mount would hide the earlier ones below it.
            let is_free = |folder: &&str| {
                !workload.mounts.iter().any(|mount| {
                    crate::paths::within(&crate::paths::canonical(&mount.target), folder)
                })
            };
            for folder in draft.scratch().filter(is_free) {
                let options = ["nosuid", "nodev", "mode=1777"];
                draft.append("mounts", json!({"destination": folder, "type": "tmpfs", "source": "tmpfs", "options": options}));
            }
        }
        "seccomp" if workload.seccomp.is_unset() => {
            draft.set("linux.seccomp", export::seccomp::profile(false))
        }
        "docker-socket" => draft.sockets().for_each(|mount| draft.remove(&mount.place)),
        "limits" => {
            if workload.memory.is_unset() {
                draft.set("linux.resources.memory.limit", draft.memory() << 20);
            }
            if workload.cpus.is_unset() {
                draft.set("linux.resources.cpu.quota", (draft.cpus() * 100_000.0) as u64);
                draft.set("linux.resources.cpu.period", 100_000);
            }
            if workload.pids.is_unset() {
                draft.set("linux.resources.pids.limit", draft.desk.choices.pids);
            }
        }
        "host-namespaces" => {
            let listed = config.one_or_more("linux.namespaces");
            for kind in draft.shared_namespaces().map(|(name, _)| name.to_lowercase()) {
                if !listed.iter().any(|own| own.str("type") == Some(&kind)) {
                    draft.append("linux.namespaces", json!({"type": kind}));
                }
            }
        }
        _ => {}
    }
}
