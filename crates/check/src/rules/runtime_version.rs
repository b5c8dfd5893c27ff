//! `runtime-version`. Only a host can answer it: see [`crate::host`].

use super::{Fix, Rule, Verdict};
use crate::report::Status::{Pass, Unknown};
use crate::workload::{Format, Workload};

pub(crate) const RULE: Rule = Rule {
    id: "runtime-version",
    passes_when: "the container runtime has no known escape",
    judge,
    fix: Fix::everywhere("run `bulkhead check --host` on the machine that starts it"),
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    vec![match workload.format {
        Format::Policy => Verdict::new(Pass, "Bulkhead uses no container runtime", None),
        _ => Verdict::new(Unknown, "the runtime's version shows only on its host", None),
    }]
}
