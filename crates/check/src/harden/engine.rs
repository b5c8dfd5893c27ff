//! Fixes for Compose services, `docker run` lines and dev containers.

use serde_json::Value;

use super::draft::Draft;
use crate::export::PROFILE_FILE;
use crate::workload::{Fact, Format, Seccomp};

/// A setting's key in Compose, and its flag.
#[derive(Clone, Copy)]
struct Setting(&'static str, &'static str);

const SECURITY: Setting = Setting("security_opt", "--security-opt");

pub(super) fn draft(draft: &mut Draft<'_, '_>, rule: &str) {
    let workload = draft.workload;
    match rule {
        "non-root" => user(draft),
        "cap-drop" => {
            draft.remove_risky_capabilities();
            if !workload.capabilities.kept().is_empty() {
                add(draft, Setting("cap_drop", "--cap-drop"), "ALL");
            }
        }
        "no-new-privileges" => {
            workload.no_new_privileges.place().inspect(|place| draft.remove(place));
            add(draft, SECURITY, "no-new-privileges:true");
        }
        "read-only-root" => {
            set(draft, Setting("read_only", "--read-only"), &workload.read_only, true);
            for folder in draft.scratch() {
                // A tmpfs takes the mode of the folder that it covers, and `/run` is root's.
                add(
                    draft,
                    Setting("tmpfs", "--tmpfs"),
                    if folder == "/run" { "/run:mode=1777" } else { folder },
                );
            }
        }
        "seccomp" => seccomp(draft),
        "docker-socket" => draft.sockets().for_each(|mount| draft.remove(&mount.place)),
        "limits" => limits(draft),
        "privileged" => _ = draft.replace(workload.privileged_at(), false),
        "host-namespaces" => draft.shared_namespaces().for_each(|(_, place)| draft.remove(place)),
        "apparmor" if workload.apparmor.value().is_some_and(|name| name == "unconfined") => {
            workload.apparmor.place().inspect(|place| draft.remove(place));
        }
        _ => {}
    }
}

fn user(draft: &mut Draft<'_, '_>) {
    let (uid, gid) = draft.desk.choices.user;
    let user = &draft.workload.user;
    if draft.workload.format != Format::Devcontainer {
        set(draft, Setting("user", "--user"), user, format!("{uid}:{gid}"));
    } else if !draft.replace(user.place(), uid.to_string()) {
        draft.set("containerUser", uid.to_string());
    }
}

/// A profile of the owner's is left alone: it may be stricter than ours in other ways.
fn seccomp(draft: &mut Draft<'_, '_>) {
    let workload = draft.workload;
    let is_stored =
        draft.desk.source(&workload.place.file).is_some_and(|source| source.path.is_some());
    match &workload.seccomp {
        Fact::Is(Seccomp::Unconfined, place) if is_stored => draft.remove(place),
        Fact::Unset if is_stored => {}
        _ => return,
    }
    let (path, written) = match workload.format {
        Format::Devcontainer => {
            let beside = draft
                .desk
                .files
                .key(workload.place.file.as_ref().as_ref())
                .with_file_name(PROFILE_FILE);
            let inside = beside.strip_prefix(&workload.home.folder).unwrap_or(&beside).display();
            let written = format!("${{localWorkspaceFolder}}/{inside}");
            (std::path::Path::new(&*workload.place.file).with_file_name(PROFILE_FILE), written)
        }
        _ => (workload.home.folder.join(PROFILE_FILE), format!("./{PROFILE_FILE}")),
    };
    draft.remedy.profile = Some(path);
    add(draft, SECURITY, &format!("seccomp={written}"));
}

fn limits(draft: &mut Draft<'_, '_>) {
    let workload = draft.workload;
    let limits = [
        (
            &workload.memory,
            "memory",
            Setting("mem_limit", "--memory"),
            Value::from(format!("{}m", draft.memory())),
        ),
        (&workload.cpus, "cpus", Setting("cpus", "--cpus"), draft.cpus().into()),
        (
            &workload.pids,
            "pids",
            Setting("pids_limit", "--pids-limit"),
            draft.desk.choices.pids.into(),
        ),
    ];
    for (fact, deployed, setting, value) in limits.into_iter().filter(|(fact, ..)| fact.is_unset())
    {
        match workload.home.deploys {
            true => draft.set(&format!("deploy.resources.limits.{deployed}"), value),
            false => set(draft, setting, fact, value),
        }
    }
}

fn set<T>(draft: &mut Draft<'_, '_>, setting: Setting, fact: &Fact<T>, value: impl Into<Value>) {
    match value.into() {
        value if draft.replace(fact.place(), value.clone()) => {}
        value if draft.workload.format == Format::Compose => draft.set(setting.0, value),
        Value::Bool(_) => flag(draft, setting.1.into()),
        Value::String(text) => flag(draft, format!("{}={text}", setting.1)),
        number => flag(draft, format!("{}={number}", setting.1)),
    }
}

fn add(draft: &mut Draft<'_, '_>, setting: Setting, value: &str) {
    match draft.workload.format {
        Format::Compose => draft.append(setting.0, value),
        _ => flag(draft, format!("{}={value}", setting.1)),
    }
}

/// It goes last, where it wins over the others.
fn flag(draft: &mut Draft<'_, '_>, flag: String) {
    if draft.workload.format == Format::Devcontainer {
        return draft.append("runArgs", flag);
    }
    let (file, at) = (&draft.workload.place.file, draft.workload.home.flags_end);
    let Some(source) = draft.desk.source(file) else { return };
    let before = &source.text[source.line_at(at).start..at];
    let gap = if before.trim().is_empty() {
        format!(" \\{}{before}", source.newline())
    } else {
        " ".into()
    };
    draft.remedy.splices.push((file.clone(), (at..at, flag + &gap)));
}
