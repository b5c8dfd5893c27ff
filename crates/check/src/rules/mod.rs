//! The rules, one to a file, and how a workload is put through them.

mod apparmor;
pub(crate) mod cap_drop;
pub(crate) mod docker_socket;
mod egress;
mod host_namespaces;
mod host_paths;
mod limits;
mod nested_sandbox;
mod no_new_privileges;
mod non_root;
mod privileged;
mod read_only_root;
pub(crate) mod runtime_version;
mod seccomp;
pub(crate) mod secrets;

use crate::report::{Finding, Status};
use crate::text::{Place, among};
use crate::workload::{Fact, Format, Scope, Workload};

pub(crate) const ALL: [&Rule; 15] = [
    &non_root::RULE,
    &cap_drop::RULE,
    &no_new_privileges::RULE,
    &read_only_root::RULE,
    &seccomp::RULE,
    &docker_socket::RULE,
    &egress::RULE,
    &limits::RULE,
    &nested_sandbox::RULE,
    &runtime_version::RULE,
    &privileged::RULE,
    &host_namespaces::RULE,
    &host_paths::RULE,
    &apparmor::RULE,
    &secrets::RULE,
];

pub(crate) struct Rule {
    pub id: &'static str,
    pub passes_when: &'static str,
    /// Gives at least one verdict.
    judge: fn(&Workload) -> Vec<Verdict>,
    fix: Fix,
}

/// What to do about a rule, in each format's own terms.
struct Fix {
    compose: &'static str,
    kubernetes: &'static str,
    oci: &'static str,
    /// In flags of `docker run`.
    run: &'static str,
    policy: &'static str,
}

impl Fix {
    const fn everywhere(fix: &'static str) -> Self {
        Self { compose: fix, kubernetes: fix, oci: fix, run: fix, policy: fix }
    }

    fn of(&self, format: Format) -> &'static str {
        match format {
            Format::Compose => self.compose,
            Format::Kubernetes => self.kubernetes,
            Format::Oci => self.oci,
            Format::Policy => self.policy,
            _ => self.run,
        }
    }
}

pub(crate) struct Verdict {
    pub status: Status,
    pub message: String,
    /// Where the setting is. Without one, the workload's own place stands in.
    pub place: Option<Place>,
    /// In place of the rule's usual one.
    pub fix: Option<&'static str>,
}

impl Verdict {
    pub fn new(status: Status, message: impl Into<String>, place: Option<&Place>) -> Self {
        Self { status, message: message.into(), place: place.cloned(), fix: None }
    }

    fn with_fix(self, fix: &'static str) -> Self {
        Self { fix: Some(fix), ..self }
    }
}

/// The verdict on one setting. `judge` gets its value, or `None` if it is unset.
fn on<T, M: Into<String>>(
    fact: &Fact<T>,
    judge: impl FnOnce(Option<&T>) -> (Status, M),
) -> Vec<Verdict> {
    let (status, message) = match fact {
        Fact::Unknown(why, _) => (Status::Unknown, why.clone()),
        _ => {
            let (status, message) = judge(fact.value());
            (status, message.into())
        }
    };
    vec![Verdict::new(status, message, fact.place())]
}

/// The faults that were found, or else a pass.
fn or_pass(faults: impl IntoIterator<Item = Verdict>, message: &str) -> Vec<Verdict> {
    let mut verdicts: Vec<_> = faults.into_iter().collect();
    if verdicts.is_empty() {
        verdicts.push(Verdict::new(Status::Pass, message, None));
    }
    verdicts
}

/// For a rule whose setting privileged mode overrides.
fn undone_by_privilege(workload: &Workload, status: Status, effect: &str) -> Option<Vec<Verdict>> {
    let verdict =
        Verdict::new(status, format!("privileged mode {effect}"), workload.privileged_at());
    verdict
        .place
        .is_some()
        .then(|| vec![verdict.with_fix(privileged::RULE.fix.of(workload.format))])
}

impl Rule {
    pub fn verdicts(&self, workload: &Workload) -> Vec<Verdict> {
        let mut verdicts = match (workload.scope, self.id) {
            (Scope::Unseen, _) => {
                vec![Verdict::new(Status::Unknown, "their file is not here to be read", None)]
            }
            (Scope::Container, _) | (_, "secrets") | (Scope::Image, "non-root") => {
                (self.judge)(workload)
            }
            (Scope::Image, _) => {
                vec![Verdict::new(Status::Unknown, "it is decided when a container starts", None)]
            }
            (Scope::Data, _) => Vec::new(),
        };
        let mut doubts = workload.doubts.iter();
        let doubt = doubts.find(|doubt| doubt.rules.is_none_or(|rules| among(rules, self.id)));
        for verdict in verdicts.iter_mut().filter(|verdict| verdict.status == Status::Pass) {
            if let Some(doubt) = doubt {
                *verdict = Verdict::new(Status::Unknown, &doubt.reason, Some(&doubt.place));
            } else if let Fact::Unknown(why, place) = &workload.privileged
                && among("cap-drop seccomp apparmor docker-socket egress", self.id)
            {
                let message = format!("it may be privileged: {why}");
                *verdict = Verdict::new(Status::Unknown, message, Some(place));
            }
        }
        verdicts
    }

    pub fn worst(&self, workload: &Workload) -> Status {
        self.verdicts(workload).iter().map(|verdict| verdict.status).max().unwrap_or(Status::Pass)
    }

    pub fn is_waived(&self, workload: &Workload) -> bool {
        workload.waivers.iter().any(|waiver| waiver.rule == self.id)
    }

    pub fn finding(&self, workload: &Workload, verdict: Verdict) -> Finding {
        let place = verdict.place.as_ref().unwrap_or(&workload.place);
        let open = verdict.status != Status::Pass;
        let waiver = workload.waivers.iter().find(|waiver| open && waiver.rule == self.id);
        Finding {
            rule: self.id,
            status: verdict.status,
            subject: workload.subject.clone(),
            file: place.file.to_string(),
            line: place.line(),
            message: verdict.message,
            fix: open.then(|| verdict.fix.unwrap_or_else(|| self.fix.of(workload.format))),
            waived: waiver.map(|waiver| waiver.reason.clone()),
        }
    }
}

pub(crate) fn findings(workload: &Workload) -> Vec<Finding> {
    let each = ALL.iter().flat_map(|rule| {
        rule.verdicts(workload).into_iter().map(|verdict| rule.finding(workload, verdict))
    });
    each.collect()
}
