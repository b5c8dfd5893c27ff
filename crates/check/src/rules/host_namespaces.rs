//! `host-namespaces`.

use super::{Fix, Rule, Verdict, or_pass};
use crate::report::Status::{Fail, Unknown, Warn};
use crate::workload::{Fact, Workload};

pub(super) const RULE: Rule = Rule {
    id: "host-namespaces",
    passes_when: "it shares no namespace with the host",
    judge,
    fix: Fix {
        kubernetes: "remove `hostNetwork`, `hostPID` and `hostIPC`",
        oci: "add the namespace to `linux.namespaces`, without a `path`",
        ..Fix::everywhere("remove the `host` setting; for the network, publish ports instead")
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    let faults = workload.namespaces.iter().filter_map(|(name, shared)| {
        let (status, message) = match shared {
            Fact::Is(true, _) => {
                let status = if matches!(*name, "UTS" | "cgroup" | "user") { Warn } else { Fail };
                (status, format!("it shares the host's {name} namespace"))
            }
            Fact::Unknown(why, _) => {
                (Unknown, format!("its {name} namespace may be the host's: {why}"))
            }
            _ => return None,
        };
        Some(Verdict::new(status, message, shared.place()))
    });
    or_pass(faults, "it shares no namespace with the host")
}
