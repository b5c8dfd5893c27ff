//! `bulkhead learn`.
//!
//! The sandbox chooses the hosts, so what this writes is never trusted by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_audit::Reader;
use bulkhead_plan::event::{Event, Kind};
use bulkhead_plan::host::{Host, HostRule};
use bulkhead_plan::network::Unlisted;
use bulkhead_plan::report::{Report, Usage};
use bulkhead_plan::{Access, Limits, Plan, Profile};
use bulkhead_policy::Resolved;
use clap::Args;
use serde::Deserialize;

use super::{Action, run};
use crate::error::Error;
use crate::flags::PlanFlags;
use crate::load::{self, FILE_NAME};
use crate::out_file::OutFile;
use crate::output::{say, shown};

const BESIDE: &str = "bulkhead.learned.toml";

/// Run a command with all public hosts open and no secrets, and write the policy that it needed
#[derive(Args)]
pub struct Learn {
    #[command(flatten)]
    flags: PlanFlags,
    /// Where to write it (default: bulkhead.toml, or if there is a policy bulkhead.learned.toml)
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Action for Learn {
    fn run(self) -> Result<ExitCode, Error> {
        learn(&self.flags, self.out, |plan| run::supervise(plan, None, self.command))
    }
}

/// Has `work` run a plan with all public hosts open. It returns the report and the audit log.
pub fn learn(
    flags: &PlanFlags,
    out: Option<PathBuf>,
    work: impl FnOnce(&mut Plan) -> Result<(Report, Option<PathBuf>), Error>,
) -> Result<ExitCode, Error> {
    let mut resolved = load::trusted(flags)?;
    let by_flags = load::resolve(None, &flags.only("env")?, &load::cwd()?)?.passed;
    let has_policy = !resolved.plan.policy_files.is_empty() || load::find(&load::cwd()?)?.is_some();
    let chooses_profile = !has_policy && flags.value("profile").is_none();
    if chooses_profile {
        resolved = load::trusted(&flags.and("profile", "dev"))?;
    }
    let mut plan = resolved.plan.clone();
    plan.network.unlisted = Unlisted::AllowPublic;
    plan.network.secrets.clear();
    plan.network.logins.clear();
    // A policy passes its keys on the strength of its allowlist.
    plan.env.retain(|name, _| by_flags.contains(name) || !resolved.passed.contains(name));

    let path = out.unwrap_or_else(|| if has_policy { BESIDE } else { FILE_NAME }.into());
    let file = OutFile::prepare("write the policy", &path)?;
    say("learning: EVERY PUBLIC HOST IS OPEN, so the command can send out all that it can read. \
             It gets no secret, and no variable that a policy passes.");
    let (report, log) = work(&mut plan)?;
    let log = log.ok_or_else(|| Error::new("there is no audit log to learn from"))?;
    let hosts = reached(&log).map_err(|cause| Error::io("read", &log, cause))?;

    let small = chooses_profile && fits(&report.usage, &Limits::of(Profile::Agent));
    file.write(compose(&resolved, if small { Profile::Agent } else { plan.profile }, &hosts))?;
    let next = match has_policy {
        true => "copy the hosts that you accept into your policy",
        false => "review it, then run `bulkhead trust`",
    };
    let listed: String = hosts.iter().map(|host| format!("\n  {host}")).collect();
    say(format_args!("wrote {} with {} hosts; {next}{listed}", shown(&path), hosts.len()));
    Ok(report.exit.code.into())
}

/// The destination of each connection that the gateway let all the way through.
fn reached(log: &Path) -> std::io::Result<BTreeSet<String>> {
    let (mut reader, mut connections) = (Reader::open(log)?, BTreeMap::new());
    while let Some((_, record)) = reader.record()? {
        let Ok(Event { kind, connection: Some(id), host, port, decision: Some(decision), .. }) =
            Event::deserialize(record)
        else {
            continue;
        };
        if [Kind::Connect, Kind::ServerName, Kind::Address].contains(&kind) {
            connections.insert(id, host.zip(port).filter(|_| decision.allowed));
        }
    }
    let outside = connections
        .into_values()
        .flatten()
        .filter(|(host, _)| !matches!(host, Host::Address(ip) if ip.is_loopback()));
    Ok(outside.map(|(host, port)| HostRule::exactly(&host, port).to_string()).collect())
}

/// Whether the run would have had room to spare under `limits`.
fn fits(usage: &Usage, limits: &Limits) -> bool {
    let share = |millicpus| usage.wall_ms.max(1000) * u64::from(millicpus) / 1000;
    limits.memory.is_none_or(|bytes| usage.peak_memory_bytes < bytes / 3 * 2)
        && limits.millicpus.is_none_or(|millicpus| usage.cpu_ms <= share(millicpus))
}

/// The hosts, and the other grants that the run had.
fn compose(
    Resolved { plan, passed, .. }: &Resolved,
    profile: Profile,
    hosts: &BTreeSet<String>,
) -> String {
    fn list(key: &str, items: impl IntoIterator<Item: ToString>) -> String {
        let lines: String =
            items.into_iter().map(|item| format!("    {},\n", quoted(&item.to_string()))).collect();
        if lines.is_empty() { lines } else { format!("{key} = [\n{lines}]\n") }
    }
    let network = &plan.network;
    let mounts = plan.mounts.iter().map(|mount| {
        let access = if mount.access == Access::ReadWrite { "rw" } else { "ro" };
        format!("{}:{}:{access}", mount.source.display(), mount.target.display())
    });
    let fixed = plan.env.iter().filter(|(name, _)| !passed.contains(*name));
    let tables = [
        ("files", list("hide", &plan.hide) + &list("mounts", mounts)),
        ("env", list("pass", passed)),
        (
            "env.set",
            fixed
                .map(|(name, value)| {
                    format!("{} = {}\n", quoted(name), quoted(&value.to_string_lossy()))
                })
                .collect(),
        ),
        ("process", if plan.tracing { "tracing = true\n" } else { "" }.into()),
        (
            "network",
            [
                list("allow", hosts),
                list(
                    "resolve",
                    network
                        .resolve
                        .iter()
                        .map(|it| format!("{}:{}={}", it.host, it.port, it.address)),
                ),
                list("ca", network.ca.iter().map(|path| path.display())),
                list(
                    "publish",
                    network.publish.iter().map(|it| format!("{}:{}", it.host_port, it.port)),
                ),
                list("host_ports", &network.host_ports),
            ]
            .concat(),
        ),
    ];
    let mut text = format!(
        "# What one run reached. The command chose these hosts, so review them before `bulkhead trust`.\n\
         version = 1\nprofile = {}\n",
        serde_json::json!(profile)
    );
    text.extend(
        tables
            .iter()
            .filter(|(_, keys)| !keys.is_empty())
            .map(|(name, keys)| format!("\n[{name}]\n{keys}")),
    );
    text
}

/// A JSON string is a TOML string too, but for this one character.
fn quoted(text: &str) -> String {
    serde_json::json!(text).to_string().replace('\x7f', r"\u007f")
}
