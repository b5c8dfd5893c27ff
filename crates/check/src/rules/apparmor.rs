//! `apparmor`.

use super::{Fix, Rule, Verdict, on, undone_by_privilege};
use crate::report::Status::{Fail, Pass, Unknown, Warn};
use crate::text::quote;
use crate::workload::{Format, Workload};

pub(super) const RULE: Rule = Rule {
    id: "apparmor",
    passes_when: "an AppArmor profile confines it",
    judge,
    fix: Fix {
        compose: "load `bulkhead export apparmor` and add `apparmor=bulkhead` to `security_opt`",
        kubernetes: "set `securityContext.appArmorProfile` to `RuntimeDefault` or a loaded profile",
        oci: "load `bulkhead export apparmor` and set `process.apparmorProfile` to `bulkhead`",
        run: "load `bulkhead export apparmor` and pass `--security-opt apparmor=bulkhead`",
        policy: "add `apparmor` to `require`",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    let named = workload.apparmor.value().is_some();
    let undone = undone_by_privilege(workload, Fail, "turns the default profile off");
    undone.filter(|_| !named || workload.format == Format::Kubernetes).unwrap_or_else(|| {
        on(&workload.apparmor, |profile| match (profile.map(String::as_str), workload.format) {
            (Some("unconfined"), _) => (Fail, "AppArmor is turned off for it".into()),
            (Some(name), _) => (Pass, format!("the profile {} confines it", quote(name))),
            (None, Format::Oci | Format::Inspect | Format::Live) => {
                (Warn, "no AppArmor profile confines it".into())
            }
            (None, _) => (Unknown, "a default profile applies only if the host has one".into()),
        })
    })
}
