//! A plan as a person or a script reads it. The values of passed variables never appear.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use bulkhead_plan::login::Login;
use bulkhead_plan::secret::{Secret, Source};
pub use bulkhead_plan::text::size;
use bulkhead_plan::{Access, Limits};
use bulkhead_policy::Resolved;
use serde::Serialize;
use serde_json::{Value, json};

use crate::output::shown;

/// One labelled line for each thing that is granted or limited.
pub fn text(resolved: &Resolved) -> String {
    let (plan, network) = (&resolved.plan, &resolved.plan.network);
    let mut lines = Vec::new();
    let mut add = |label: &str, items: Vec<String>| {
        for (index, item) in items.iter().enumerate() {
            lines.push(row(if index == 0 { label } else { "" }, item));
        }
    };
    add("name", each(&plan.name));
    add("tier", each([plan.tier.name()]));
    add("min tier", each(plan.min_tier.map(|tier| tier.name())));
    add("profile", each([word(plan.profile)]));
    add("image", each(&plan.image));
    add("workdir", each(plan.workdir.iter().map(|path| path.display())));
    add("require", each(plan.require.iter().map(|layer| layer.name())));
    add("limits", limits(&plan.limits));
    let workspace = plan.workspace.as_ref().map_or("none".into(), |workspace| {
        let broad = if workspace.allow_broad { ", may be / or your whole home" } else { "" };
        format!("{} ({}{broad})", workspace.path.display(), word(workspace.mode))
    });
    add("workspace", vec![workspace]);
    add("hide", each(&plan.hide));
    let mounts = plan.mounts.iter().map(|mount| {
        let access = if mount.access == Access::ReadWrite { "rw" } else { "ro" };
        format!("{} at {} ({access})", mount.source.display(), mount.target.display())
    });
    add("mounts", each(mounts));
    let volumes = plan.volumes.iter().map(|volume| {
        let at = std::path::Path::new("~").join(&volume.target);
        format!("{} at {} ({})", volume.name, at.display(), word(volume.access))
    });
    add("volumes", each(volumes));
    add("toolchains", each([if plan.toolchains { "shown, read-only" } else { "not shown" }]));
    let passed = resolved.passed.iter().map(|name| {
        let state = if plan.env.contains_key(name) { "your value" } else { "yours, now unset" };
        format!("{name} ({state})")
    });
    let fixed = fixed(resolved).into_iter().map(|(name, value)| format!("{name}={value}"));
    add("env", each(passed.chain(fixed)));
    add("tools", each(plan.offered.iter().flatten().map(word)));
    let browser = Some(&plan.browser).filter(|it| **it != Default::default());
    add("browser", each(browser.map(|it| it.engine.name())));
    add("", each(plan.browser.program.iter().map(|path| format!("from {}", path.display()))));
    add("", each(plan.browser.identity.iter().map(|name| format!("as {name}"))));
    add("gpu", each(&plan.gpu));
    add("tracing", each(plan.tracing.then_some("allowed")));
    add("allow", if network.allow.is_empty() { each(["no host"]) } else { each(&network.allow) });
    add("deny", each(&network.deny));
    let pins = network.resolve.iter().map(|p| format!("{}:{} at {}", p.host, p.port, p.address));
    add("resolve", each(pins));
    add("ca", each(network.ca.iter().map(|path| path.display())));
    let published = network.publish.iter();
    add("publish", each(published.map(|p| format!("{} as host port {}", p.port, p.host_port))));
    add("host ports", each(&network.host_ports));
    add("proxy", each(network.ignore_proxy.then_some("none")));
    add("inspect", each(network.inspect_all.then_some("all")));
    add("requests", each(&network.rules));
    add("private", each(&network.private));
    add("then only", each(&network.after_private));
    add("secrets", network.secrets.iter().flat_map(secret).collect());
    add("logins", network.logins.iter().map(login).collect());
    add("blocked", each(network.blocked_pages.then_some("shown as pages")));
    add("screen", each(plan.screen));
    let recorded = [(network.record_queries, "query values"), (network.record_bodies, "bodies")];
    add("audit", each(recorded.into_iter().filter_map(|(on, what)| on.then_some(what))));
    lines.join("\n")
}

/// One line of [`text`].
pub fn row(label: &str, item: &str) -> String {
    format!("{label:<12}{}", shown(item))
}

/// The same, for scripts.
pub fn json(resolved: &Resolved) -> Value {
    let mut value = bulkhead_audit::describe(&resolved.plan);
    value["env"] = json!({"pass": resolved.passed, "set": fixed(resolved)});
    value
}

/// Where it comes from matters most to a reviewer: a command runs outside the sandbox.
fn secret(secret: &Secret) -> Vec<String> {
    let source = match &secret.source {
        Source::Vault(name) => format!("the vault's {name}, else your ${name}"),
        Source::Env(name) => format!("your ${name}"),
        Source::File(path) => format!("the file {}", path.display()),
        Source::Command { words, .. } => format!("running {words:?} outside the sandbox"),
        _ => "an unknown source".into(),
    };
    let budget = &secret.budget;
    let mut terms = each(secret.headers.iter().map(|name| format!("also in the header {name}")));
    terms.extend(secret.query.iter().map(|name| format!("also in the parameter {name}")));
    terms.extend((!secret.database_tls).then(|| "also in database logins without TLS".into()));
    terms.extend(budget.requests.map(|count| format!("{count} requests")));
    terms.extend(budget.rate.map(|(count, window)| format!("{count} in {}", duration(window))));
    terms.extend(budget.expires.map(|time| format!("for {}", duration(time))));
    let first = format!("{} to {}, from {source}", secret.name, each(&secret.hosts).join(", "));
    [first].into_iter().chain(terms.iter().map(|term| format!("  {term}"))).collect()
}

fn login(login: &Login) -> String {
    let mut text = format!("{} to {}", login.name, each(&login.hosts).join(", "));
    if !login.readable.is_empty() {
        text += &format!("; the sandbox can read {}", login.readable.join(", "));
    }
    text + if login.save { "" } else { "; changes are not saved" }
}

/// The variables whose values were written out, and so are no secret from the reader.
fn fixed(resolved: &Resolved) -> BTreeMap<&str, String> {
    let fixed = resolved.plan.env.iter().filter(|(name, _)| !resolved.passed.contains(*name));
    fixed.map(|(name, value)| (name.as_str(), value.to_string_lossy().into_owned())).collect()
}

fn limits(limits: &Limits) -> Vec<String> {
    let or_none = |value: Option<String>| Some(value.unwrap_or_else(|| "none".into()));
    let rate = |bytes| size(bytes) + "/s";
    let all = [
        ("memory", or_none(limits.memory.map(size))),
        ("memory_soft", limits.memory_soft.map(size)),
        ("cpus", or_none(limits.millicpus.map(|quota| (f64::from(quota) / 1000.0).to_string()))),
        ("cpu_weight", Some(limits.cpu_weight.to_string())),
        ("pids", or_none(limits.pids.map(|count| count.to_string()))),
        ("io_read", limits.io_read.map(rate)),
        ("io_write", limits.io_write.map(rate)),
        ("timeout", or_none(limits.timeout.map(duration))),
        ("tmpfs", Some(size(limits.tmpfs_bytes()))),
        ("disk", or_none(limits.disk.map(size))),
        ("lifetime", limits.lifetime.map(duration)),
        ("idle", or_none(limits.idle.map(duration))),
        ("reveal", Some(limits.reveal.to_string())),
    ];
    all.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?))).collect()
}

pub fn duration(time: Duration) -> String {
    let mut left = time.as_millis();
    let units = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    let parts = units.into_iter().filter_map(|(name, length)| {
        let count = left / length;
        left %= length;
        (count > 0).then(|| format!("{count}{name}"))
    });
    parts.collect()
}

/// A plain enum's name in a policy.
pub fn word(value: impl Serialize) -> String {
    json!(value).as_str().unwrap_or_default().to_owned()
}

fn each(items: impl IntoIterator<Item: Display>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}
