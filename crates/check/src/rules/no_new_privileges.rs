//! `no-new-privileges`.

use super::{Fix, Rule, Verdict, on};
use crate::report::Status::{Fail, Pass};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "no-new-privileges",
    passes_when: "no program can gain privileges when it starts",
    judge,
    fix: Fix {
        compose: "add `no-new-privileges:true` to `security_opt`",
        kubernetes: "set `securityContext.allowPrivilegeEscalation: false`, which holds only \
                     without `privileged` and `SYS_ADMIN`",
        oci: "set `process.noNewPrivileges` to true",
        run: "pass `--security-opt no-new-privileges`",
        policy: "",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    on(&workload.no_new_privileges, |set| match set {
        Some(true) => (Pass, "set-uid programs give it nothing"),
        _ => (Fail, "a set-uid program such as `sudo` can raise its privileges"),
    })
}
