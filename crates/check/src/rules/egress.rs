//! `egress`.

use super::{Fix, Rule, Verdict, on, undone_by_privilege};
use crate::report::Status::{Fail, Pass, Warn};
use crate::workload::{Egress, Workload};

pub(super) const RULE: Rule = Rule {
    id: "egress",
    passes_when: "outbound traffic is restricted from outside",
    judge,
    fix: Fix {
        compose: "use `network_mode: none`, or only `internal: true` networks with a proxy, as \
                  `bulkhead export compose` does",
        kubernetes: "select the pod with a NetworkPolicy of type `Egress` that names its \
                     destinations, as `bulkhead export pod` does",
        oci: "give it a network namespace of its own, with no route out",
        run: "pass `--network none`, or an `--internal` network with `bulkhead proxy` on it",
        policy: "name hosts in `network.allow` in place of whole networks",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    if let Some(place) = workload.shares("network") {
        return vec![Verdict::new(Fail, "it uses the host's network", Some(place))];
    }
    let verdicts = on(&workload.egress, |egress| match egress {
        Some(Egress::Restricted(how)) => (Pass, how.clone()),
        Some(Egress::Leaky(how)) => (Warn, how.clone()),
        Some(Egress::Open(how)) => (Fail, how.clone()),
        None => (Fail, "the default network reaches every host".into()),
    });
    let undone = undone_by_privilege(workload, Warn, "lets it leave its network");
    undone.filter(|_| verdicts[0].status == Pass).unwrap_or(verdicts)
}
