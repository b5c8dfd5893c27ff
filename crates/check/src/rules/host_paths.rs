//! `host-paths`.

use super::{Fix, Rule, Verdict, docker_socket, or_pass};
use crate::paths::{canonical, within};
use crate::report::Status::{self, Fail, Unknown, Warn};
use crate::text::{UNSET, quote};
use crate::workload::{Mount, MountSource, Workload};

pub(super) const RULE: Rule = Rule {
    id: "host-paths",
    passes_when: "no sensitive host path or device is mounted",
    judge,
    fix: Fix::everywhere("mount only the project's own folders, and read-only where that will do"),
};

/// To read any part of these is to have credentials or the host's insides.
const SECRET: &str = "/proc /boot /etc/shadow /etc/gshadow /etc/ssh /etc/sudoers /etc/kubernetes \
    /etc/rancher /etc/ssl/private /var/lib/docker /var/lib/containerd /var/lib/containers \
    /var/lib/kubelet /var/lib/etcd /run/systemd /run/dbus /run/secrets ~/.ssh ~/.aws ~/.azure \
    ~/.kube ~/.docker ~/.gnupg ~/.netrc ~/.git-credentials ~/.npmrc ~/.pypirc ~/.config/gcloud \
    ~/.config/gh ~/.local/state/bulkhead ~/.local/share/keyrings ~/.claude ~/.claude.json ~/.codex";
/// The host runs or trusts what is in these.
const SYSTEM: &str = "/etc /sys /usr /bin /sbin /lib /lib64 /var/log /var/spool/cron ~/.bashrc \
    ~/.profile ~/.zshrc ~/.gitconfig ~/.local/bin ~/.config/systemd ~/.config/autostart";
const HARMLESS_DEVICES: &str = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom";
/// Devices that are meant to be shared, though each is a driver to attack. Matched as prefixes.
const SHARED_DEVICES: &str = "/dev/dri /dev/nvidia /dev/kfd /dev/accel /dev/snd /dev/video /dev/fuse /dev/net/tun /dev/kvm \
     /dev/shm /dev/tty /dev/bus/usb";

fn judge(workload: &Workload) -> Vec<Verdict> {
    let mounts = workload.mounts.iter().filter(|mount| !docker_socket::is_socket(mount));
    or_pass(mounts.filter_map(fault), "no sensitive host path is mounted")
}

fn fault(mount: &Mount) -> Option<Verdict> {
    let (status, message) = match &mount.source {
        MountSource::Private => return None,
        MountSource::Unknown(why) => (Unknown, why.clone()),
        MountSource::Host(path) | MountSource::Device(path) => {
            let (status, why) = risk(&canonical(path), mount.read_only)?;
            (status, format!("it mounts {}, {why}", quote(path)))
        }
    };
    Some(Verdict::new(status, message, Some(&mount.place)))
}

fn risk(path: &str, read_only: bool) -> Option<(Status, &'static str)> {
    let any = |list: &str, test: &dyn Fn(&str) -> bool| list.split_ascii_whitespace().any(test);
    if path.contains(UNSET) {
        Some((Unknown, "whose value is not known here"))
    } else if any(HARMLESS_DEVICES, &|device| device == path) {
        None
    } else if any(SHARED_DEVICES, &|device| path.starts_with(device)) {
        Some((Warn, "a device that it shares with the host"))
    } else if within(path, "/dev") {
        Some((Fail, "which gives it the host's hardware"))
    } else if any("/home /Users", &|homes| homes == path)
        || any(SECRET, &|secret| within(path, secret) || within(secret, path))
    {
        Some((Fail, "which holds credentials or the host's own state"))
    } else if !read_only && any(SYSTEM, &|system| within(path, system) || within(system, path)) {
        Some((Fail, "writable, and the host trusts what is there"))
    } else if within(path, "/sys") || within(path, "/var/log") {
        Some((Warn, "which tells it much about the host"))
    } else {
        None
    }
}
