//! `non-root`.

use super::{Fix, Rule, Verdict, on};
use crate::report::Status::{Fail, Pass, Unknown, Warn};
use crate::text::quote;
use crate::workload::{Scope, User, Workload};

pub(super) const RULE: Rule = Rule {
    id: "non-root",
    passes_when: "the user is not root, and not below 1000",
    judge,
    fix: Fix {
        compose: "set `user: \"1000:1000\"`",
        kubernetes: "set `runAsUser: 1000` and `runAsNonRoot: true` in `securityContext`",
        oci: "set `process.user.uid` and `gid` to 1000",
        run: "pass `--user 1000:1000`",
        policy: "",
    },
};

fn judge(workload: &Workload) -> Vec<Verdict> {
    let verdicts = on(&workload.user, |user| match user {
        None => (Unknown, "no user is set, so the image decides, and most run as root".into()),
        Some(User::Id(0)) if workload.remapped => {
            (Warn, "it runs as root, though in a user namespace".into())
        }
        Some(User::Id(0)) => (Fail, "it runs as root".into()),
        Some(User::Id(id @ ..1000)) => {
            (Warn, format!("it runs as uid {id}, which may be a system account on the host"))
        }
        Some(User::Id(id)) => (Pass, format!("it runs as uid {id}")),
        Some(User::Named(name)) => {
            (Unknown, format!("the uid of {} is in the image, and may be 0", quote(name)))
        }
        Some(User::Created { name, system: true }) => {
            (Warn, format!("it runs as {}, a system account below 1000", quote(name)))
        }
        Some(User::Created { name, system: false }) => {
            (Pass, format!("it runs as {}, an ordinary account", quote(name)))
        }
        Some(User::NotRoot) => (Pass, "`runAsNonRoot` stops it from starting as root".into()),
    });
    match workload.scope {
        Scope::Image => {
            let fix = "end the last stage with `USER 1000:1000`";
            verdicts.into_iter().map(|verdict| verdict.with_fix(fix)).collect()
        }
        _ => verdicts,
    }
}
