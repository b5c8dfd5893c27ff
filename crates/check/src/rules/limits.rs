//! `limits`.

use super::{Fix, Rule, Verdict};
use crate::report::Status::{Fail, Pass, Unknown};
use crate::text::listed;
use crate::units::rounded;
use crate::workload::{Fact, Workload};

pub(super) const RULE: Rule = Rule {
    id: "limits",
    passes_when: "memory, CPU and processes are capped",
    judge,
    fix: Fix {
        compose: "set `mem_limit`, `cpus` and `pids_limit`",
        kubernetes: "set `memory` and `cpu` in `resources.limits`, and the kubelet's `podPidsLimit`",
        oci: "set `memory.limit`, `cpu.quota` and `pids.limit` in `linux.resources`",
        run: "pass `--memory`, `--cpus` and `--pids-limit`",
        policy: "set `memory`, `cpus` and `pids` under `[limits]`",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    let limits = [
        ("memory", &workload.memory, "MiB", f64::from(1 << 20)),
        ("CPU", &workload.cpus, "CPU", 1.0),
        ("processes", &workload.pids, "processes", 1.0),
    ];
    let (mut missing, mut amounts, mut unknown) = (Vec::new(), Vec::new(), None);
    for (name, fact, unit, scale) in limits {
        match fact {
            Fact::Unset => missing.push(name),
            Fact::Is(amount, _) => amounts.push(format!("{} {unit}", rounded(amount / scale))),
            Fact::Unknown(why, place) => {
                let message = format!("the cap on {name} cannot be told: {why}");
                unknown.get_or_insert(Verdict::new(Unknown, message, Some(place)));
            }
        }
    }
    vec![match unknown {
        _ if !missing.is_empty() => {
            Verdict::new(Fail, format!("there is no cap on {}", listed(&missing)), None)
        }
        Some(unknown) => unknown,
        None => {
            let message = format!("it is capped at {}", listed(&amounts));
            Verdict::new(Pass, message, workload.memory.place())
        }
    }]
}
