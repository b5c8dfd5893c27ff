//! `docker-socket`.

use super::{Fix, Rule, Verdict, or_pass, undone_by_privilege};
use crate::paths::{canonical, within};
use crate::report::Status::{Fail, Unknown, Warn};
use crate::text::{UNSET, among, quote};
use crate::workload::{Mount, MountSource, Variable, Workload};

pub(super) const RULE: Rule = Rule {
    id: "docker-socket",
    passes_when: "no container engine is reachable",
    judge,
    fix: Fix::everywhere("take it away, read-only or not: whoever can use an engine owns its host"),
};

/// Where engines listen, as [`canonical`] spells it. `*` is a user's number.
pub(crate) const SOCKETS: [&str; 16] = [
    "/run/docker.sock",
    "/run/docker/containerd/containerd.sock",
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/dockershim.sock",
    "/run/buildkit/buildkitd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/user/*/docker.sock",
    "/run/user/*/podman/podman.sock",
    "~/.docker/run/docker.sock",
    "~/.docker/desktop/docker.sock",
    "~/.colima/default/docker.sock",
    "~/.orbstack/run/docker.sock",
];

/// Whether a path's last part is the name of an engine's socket.
pub(crate) fn names_a_socket(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default();
    among("docker.sock.raw docker.raw.sock docker_engine", name)
        || SOCKETS.iter().any(|socket| socket.rsplit('/').next() == Some(name))
}

/// Whether the mount is of the socket itself, and so serves nothing else.
pub(crate) fn is_socket(mount: &Mount) -> bool {
    match &mount.source {
        MountSource::Host(path) => {
            names_a_socket(&canonical(path)) || names_a_socket(&mount.target)
        }
        _ => names_a_socket(&mount.target),
    }
}

fn judge(workload: &Workload) -> Vec<Verdict> {
    let mounts = workload.mounts.iter().filter_map(through_mount);
    let faults = mounts.chain(workload.variables.iter().filter_map(through_address));
    let privileged = undone_by_privilege(workload, Warn, "lets it get at the host's engine");
    or_pass(faults.chain(privileged.into_iter().flatten()), "no engine's socket is in reach")
}

fn through_mount(mount: &Mount) -> Option<Verdict> {
    let (status, message) = match &mount.source {
        _ if is_socket(mount) => {
            (Fail, format!("a container engine's socket is at {}", quote(&mount.target)))
        }
        MountSource::Host(path) if path.contains(UNSET) => {
            (Unknown, format!("it mounts {}, whose value is not known here", quote(path)))
        }
        MountSource::Host(path) => {
            let socket = socket_under(&canonical(path))?;
            (Fail, format!("it mounts {}, where an engine keeps `{socket}`", quote(path)))
        }
        MountSource::Unknown(why) => (Unknown, why.clone()),
        MountSource::Device(_) | MountSource::Private => return None,
    };
    Some(Verdict::new(status, message, Some(&mount.place)))
}

fn socket_under(folder: &str) -> Option<&'static str> {
    let user = folder.strip_prefix("/run/user/").and_then(|rest| rest.split('/').next());
    let folder = if folder == "/var" { "/run" } else { folder };
    SOCKETS.into_iter().find(|socket| within(&socket.replace('*', user.unwrap_or("*")), folder))
}

fn through_address(Variable { name, value, .. }: &Variable) -> Option<Verdict> {
    if !among("DOCKER_HOST CONTAINER_HOST BUILDKIT_HOST", name) {
        return None;
    }
    let (status, message) = match value.split_once("://") {
        _ if value.is_empty() => return None,
        Some(("unix", _)) => (Warn, format!("`{name}` expects an engine on a socket")),
        _ if value.starts_with(UNSET) => (Unknown, format!("`{name}` may name an engine")),
        _ => (Fail, format!("`{name}` names an engine on the network")),
    };
    Some(Verdict::new(status, message, Some(&value.place)))
}
