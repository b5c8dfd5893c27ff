//! Whether this server can enforce its policy, which it finds out by trying a sandbox.

use std::fs;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::State;
use bulkhead_plan::limits::Controller;
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Command, Stdio};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::error::{Kind, Result};
use crate::http::{Json, Shared};
use crate::manager::{Manager, blocking};

/// No client's sandbox has this name.
const TRIAL: &str = "readiness-trial";
const UNTRIED: &str = "this server has not finished trying a sandbox";
/// How long a call waits for the first trial.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Words of a cause, and its fix in a pod. The usual fixes are for a host or for Docker.
const POD_FIXES: [(&str, &str); 4] = [
    (
        "no writable cgroup",
        "set runtimeClassName to a class that lets the container write to its cgroup (containerd: \
         cgroup_writable = true and SystemdCgroup = true; with crun, also security.runAsUser = 0)",
    ),
    ("a seccomp filter", "give the container a seccompProfile that allows them, or Unconfined"),
    ("fresh /proc", "set hostUsers: false on the pod, and procMount: Unmasked on the container"),
    (
        "AppArmor restricts",
        "on the node, run `sysctl kernel.apparmor_restrict_unprivileged_userns=0`",
    ),
];

#[derive(Debug, Default)]
pub struct Readiness {
    /// The latest trial's outcome.
    verdict: watch::Sender<Option<Result<(), String>>>,
    begun: OnceLock<()>,
}

/// Starts the trials, once. A pod does so before it joins, and another server when it is asked.
pub fn begin(manager: &Shared) {
    manager.readiness.begun.get_or_init(|| {
        manager.fleet.iter().for_each(|fleet| fleet.set_unfit(Some(UNTRIED.into())));
        tokio::spawn(try_until_it_works(manager.clone()));
    });
}

/// `GET /ready`.
pub async fn show(State(manager): State<Shared>) -> Result<Json<Value>> {
    begin(&manager);
    let mut verdict = manager.readiness.verdict.subscribe();
    _ = timeout(PATIENCE, verdict.wait_for(Option::is_some)).await;
    let verdict = verdict.borrow().clone().unwrap_or_else(|| Err(UNTRIED.into()));
    verdict.or_else(|reason| Kind::Unavailable.fail(reason))?;
    manager.fleet.iter().try_for_each(|fleet| fleet.check_ready())?;
    match manager.stopping.is_cancelled() {
        true => Kind::Unavailable.fail("the server is stopping"),
        false => Ok(Json(json!({"status": "ready"}))),
    }
}

async fn try_until_it_works(manager: Shared) {
    let mut pause = Duration::from_secs(1);
    while !manager.stopping.is_cancelled() {
        let (own, in_pod) = (Arc::clone(&manager), manager.fleet.is_some());
        let outcome = blocking(move || trial(&own)).await;
        let verdict = outcome.map_err(|error| explain(&error.message, in_pod));
        let reason = verdict.clone().err();
        manager.fleet.iter().for_each(|fleet| fleet.set_unfit(reason.clone()));
        if manager.readiness.verdict.send_replace(Some(verdict.clone())) != Some(verdict) {
            let event = if reason.is_some() { "unfit" } else { "fit" };
            manager.log.write(event, json!({"reason": reason}));
        }
        if reason.is_none() {
            return;
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Makes a sandbox with all that the policy grants, as a client would, and runs a command in it.
fn trial(manager: &Manager) -> Result<()> {
    let (mut plan, options) = (manager.settings.policy.clone(), &manager.settings.options);
    manager.furnish(&mut plan)?;
    (plan.name, plan.limits.timeout, plan.limits.lifetime) = (Some(TRIAL.into()), None, None);
    if manager.fleet.is_some() {
        // A profile's limits would only get a warning, and the pods would then differ.
        plan.limits.required.extend([Controller::Memory, Controller::Cpu, Controller::Pids]);
    }
    let kept = Kept::at(TRIAL, options)?;
    // A server that was killed may have left one.
    _ = kept.remove(true);
    let command = Command::new(["true"]).stdin(Stdio::Null).stdout(Stdio::Null).stderr(Stdio::Null);
    let report = Kept::create(&plan, None, options).and_then(|_| kept.run(command));
    _ = kept.remove(true);
    let logs = manager.home.audit().list().unwrap_or_default();
    logs.iter().filter(|log| log.name == TRIAL).for_each(|log| _ = fs::remove_file(&log.path));
    let report = report?;
    match report.exit.code {
        // An image need not have the program.
        0 | 127 => Ok(()),
        code => {
            Kind::Refused.fail(format!("`true` ended with {code}; {}", report.notes.join("; ")))
        }
    }
}

/// An error's text is its cause, a semicolon, and its fix.
fn explain(error: &str, in_pod: bool) -> String {
    let cause = error.split_once("; ").map_or(error, |(cause, _)| cause);
    // The limits of a profile were set by nobody.
    let cause = cause.trim_start_matches("cannot enforce the limit that you set: ");
    match POD_FIXES.iter().find(|(words, _)| in_pod && cause.contains(words)) {
        Some((_, fix)) => format!("no sandbox can run under the policy: {cause}; {fix}"),
        None => format!("no sandbox can run under the policy: {error}"),
    }
}
