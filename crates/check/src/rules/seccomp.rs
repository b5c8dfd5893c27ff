//! `seccomp`.

use super::{Fix, Rule, Verdict, on, undone_by_privilege};
use crate::report::Status::{self, Fail, Pass, Unknown, Warn};
use crate::seccomp::Action;
use crate::text::listed;
use crate::workload::{Format, Seccomp, Workload};

pub(super) const RULE: Rule = Rule {
    id: "seccomp",
    passes_when: "the profile refuses ptrace, keyctl, add_key, unshare, mount, pivot_root, chroot \
                  and new user namespaces",
    judge,
    fix: Fix {
        compose: "save `bulkhead export seccomp` and add `seccomp=FILE` to `security_opt`",
        kubernetes: "put `bulkhead export seccomp` on the nodes and beside this file, and name it \
                     in a `seccompProfile` of type `Localhost`",
        oci: "set `linux.seccomp` to the output of `bulkhead export seccomp`",
        run: "save `bulkhead export seccomp` and pass `--security-opt seccomp=FILE`",
        policy: "remove `process.tracing`",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    undone_by_privilege(workload, Fail, "turns the default filter off").unwrap_or_else(|| {
        on(&workload.seccomp, |seccomp| match seccomp {
            None if matches!(workload.format, Format::Kubernetes | Format::Oci) => {
                (Fail, "no profile is set, so by default every system call is allowed".into())
            }
            None => (Fail, "the engine's default profile allows ptrace".into()),
            Some(Seccomp::Unconfined) => (Fail, "every system call is allowed".into()),
            Some(Seccomp::RuntimeDefault) => {
                (Warn, "`RuntimeDefault` is up to the node, and containerd's allows ptrace".into())
            }
            Some(Seccomp::Allows(calls)) => describe(calls, &[]),
            Some(Seccomp::Profile(profile, by_engine)) => {
                let gaps = profile.gaps(by_engine.then_some(&workload.capabilities));
                let with = |action| -> Vec<_> {
                    gaps.iter().filter(|gap| gap.1 == action).map(|gap| gap.0).collect()
                };
                describe(&with(Action::Allow), &with(Action::Ask))
            }
        })
    })
}

fn describe(allowed: &[&str], asked: &[&str]) -> (Status, String) {
    match (allowed, asked) {
        ([], []) => (Pass, "the filter refuses tracing, keyrings, mounts and namespaces".into()),
        ([], _) => (Unknown, format!("another process decides on {}", listed(asked))),
        _ => (Fail, format!("the filter allows {}", listed(allowed))),
    }
}
