//! `privileged`.

use super::{Fix, Rule, Verdict, on};
use crate::report::Status::{Fail, Pass};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "privileged",
    passes_when: "it is not privileged",
    judge,
    fix: Fix {
        run: "remove `--privileged`",
        oci: "take away `CAP_SYS_ADMIN` and the rule that allows every device",
        ..Fix::everywhere("remove `privileged`")
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    on(&workload.privileged, |privileged| match privileged {
        Some(true) => (Fail, "it is privileged, which is as good as root on the host"),
        _ => (Pass, "it is not privileged"),
    })
}
