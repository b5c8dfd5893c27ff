//! `read-only-root`.

use super::{Fix, Rule, Verdict, on};
use crate::report::Status::{Fail, Pass};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "read-only-root",
    passes_when: "the root filesystem is read-only",
    judge,
    fix: Fix {
        compose: "set `read_only: true`, with `tmpfs` for the folders that it writes to",
        kubernetes: "set `securityContext.readOnlyRootFilesystem: true`, with an `emptyDir` for \
                     the folders that it writes to",
        oci: "set `root.readonly` to true, with a tmpfs for the folders that it writes to",
        run: "pass `--read-only`, with `--tmpfs` for the folders that it writes to",
        policy: "",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    on(&workload.read_only, |set| match set {
        Some(true) => (Pass, "the root filesystem is read-only"),
        _ => (Fail, "the root filesystem is writable, so its programs can be replaced"),
    })
}
