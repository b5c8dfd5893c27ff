//! `cap-drop`.

use super::{Fix, Rule, Verdict, undone_by_privilege};
use crate::report::Status::{self, Fail, Pass, Unknown, Warn};
use crate::text::{Text, among, listed, quote};
use crate::workload::Workload;

pub(super) const RULE: Rule = Rule {
    id: "cap-drop",
    passes_when: "all capabilities are dropped, and none that is dangerous is added back",
    judge,
    fix: Fix {
        compose: "set `cap_drop: [ALL]`, and keep `cap_add` to `NET_BIND_SERVICE` or nothing",
        kubernetes: "set `securityContext.capabilities` to `{drop: [ALL]}`",
        oci: "empty every set in `process.capabilities`",
        run: "pass `--cap-drop ALL`, and keep `--cap-add` to `NET_BIND_SERVICE` or nothing",
        policy: "",
    },
};

const HARMLESS: &str = "NET_BIND_SERVICE KILL AUDIT_WRITE IPC_LOCK SYS_NICE";
/// What an entry point needs to set up its files and switch user. They reach no further than the
/// container's own files and mounts.
const OVER_FILES: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID SETGID SETUID";

/// How bad it is to add one. A name that is not known counts as dangerous.
pub(crate) fn risk(name: &Text) -> Status {
    match &**name {
        _ if name.is_open() => Unknown,
        name if name.is_empty() || among(HARMLESS, name) => Pass,
        name if among(OVER_FILES, name) => Warn,
        _ => Fail,
    }
}

fn judge(workload: &Workload) -> Vec<Verdict> {
    if let Some(verdicts) = undone_by_privilege(workload, Fail, "grants every capability") {
        return verdicts;
    }
    let (added, dropped) = (&workload.capabilities.added, &workload.capabilities.dropped);
    let kept = workload.capabilities.kept().len();
    let worst = added.iter().map(risk).max().unwrap_or(Pass);
    let culprits: Vec<_> = added.iter().filter(|name| risk(name) == worst).collect();
    let mut names: Vec<_> = culprits.iter().map(|name| quote(name)).collect();
    names.sort_unstable();
    names.dedup();
    if names.len() > 6 {
        names = [&names[..5], &[format!("{} more", names.len() - 5)]].concat();
    }
    let (names, place) = (listed(&names), culprits.first().map(|name| &name.place));
    let drop_place = dropped.first().map(|name| &name.place);
    vec![match (worst, dropped.iter().find(|name| name.is_open())) {
        (Fail, _) => Verdict::new(Fail, format!("it has the dangerous {names}"), place),
        (_, Some(open)) if kept > 0 => Verdict::new(Unknown, open.why_open(), Some(&open.place)),
        _ if kept > 0 => {
            Verdict::new(Fail, format!("it keeps {kept} of the default capabilities"), drop_place)
        }
        (Unknown, _) => Verdict::new(Unknown, culprits[0].why_open(), place),
        (Warn, _) => {
            Verdict::new(Warn, format!("{names} can give it root's power over its files"), place)
        }
        _ if names.is_empty() => Verdict::new(Pass, "it has no capability", drop_place),
        _ => Verdict::new(Pass, format!("it has only {names}"), drop_place),
    }]
}
