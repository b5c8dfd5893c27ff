//! Explains why a host refuses user namespaces.

use std::{fs, io};

use rustix::io::Errno;

use crate::Error;

const CONTAINER_FIX: &str = "start the container with `--security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined --security-opt systempaths=unconfined`";

/// The likeliest cause of `error`, with the smallest fix.
pub(crate) fn explain(error: &io::Error) -> Error {
    let read = |path: &str| fs::read_to_string(format!("/proc/{path}")).unwrap_or_default();
    Error::Namespaces(diagnose(error, read))
}

/// The same for the one later step that containers refuse.
pub(crate) fn explain_proc(error: Errno) -> Error {
    Error::Unenforceable(format!(
        "cannot mount a fresh /proc ({error}): the kernel refuses that while parts of the present \
         one are masked, as in a container; {CONTAINER_FIX}"
    ))
}

fn diagnose(error: &io::Error, read: impl Fn(&str) -> String) -> String {
    let is = |setting: &str, value: &str| read(&format!("sys/{setting}")).trim() == value;
    let filtered = || read("self/status").lines().any(|line| line == "Seccomp:\t2");
    match Errno::from_io_error(error) {
        Some(Errno::NOSPC) => {
            let kinds = ["user", "pid", "mnt", "net", "uts", "ipc", "cgroup"];
            match kinds.iter().find(|kind| is(&format!("user/max_{kind}_namespaces"), "0")) {
                Some(kind) => format!(
                    "{kind} namespaces are switched off; as root, run \
                     `sysctl user.max_{kind}_namespaces=15000`"
                ),
                None => "this user has reached a limit on namespaces; end some sandboxes, or \
                         raise the `user.max_*_namespaces` sysctls"
                    .into(),
            }
        }
        Some(Errno::PERM | Errno::ACCESS) if is("kernel/unprivileged_userns_clone", "0") => {
            "user namespaces are reserved for root; as root, run \
             `sysctl kernel.unprivileged_userns_clone=1`"
                .into()
        }
        Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS) if filtered() => format!(
            "a seccomp filter around Bulkhead forbids user namespaces, as stock Docker's does; \
             run Bulkhead on the host, accept the weaker --tier process, or {CONTAINER_FIX}"
        ),
        Some(Errno::PERM | Errno::ACCESS)
            if is("kernel/apparmor_restrict_unprivileged_userns", "1") =>
        {
            "AppArmor restricts user namespaces to listed programs; as root, run `bulkhead setup apparmor`".into()
        }
        Some(Errno::PERM | Errno::ACCESS) => format!(
            "{error}; a security module or a chroot forbids user namespaces, so run Bulkhead \
             outside it"
        ),
        Some(Errno::INVAL) => "this kernel was built without user namespaces".into(),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restriction_gets_its_own_fix() {
        for (errno, file, contents, fix) in [
            (Errno::NOSPC, "sys/user/max_net_namespaces", "0\n", "user.max_net_namespaces=15000"),
            (Errno::PERM, "sys/kernel/unprivileged_userns_clone", "0\n", "userns_clone=1"),
            (
                Errno::PERM,
                "sys/kernel/apparmor_restrict_unprivileged_userns",
                "1\n",
                "setup apparmor",
            ),
            (Errno::PERM, "self/status", "Name:\tx\nSeccomp:\t2\n", "seccomp=unconfined"),
            (Errno::PERM, "", "", "chroot"),
        ] {
            let read = |path: &str| if path == file { contents.into() } else { String::new() };
            let advice = diagnose(&errno.into(), read);
            assert!(advice.contains(fix), "{file}: {advice}");
        }
    }
}
