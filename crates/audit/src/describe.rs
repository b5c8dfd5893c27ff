//! A plan as a log's first record has it.

use std::path::PathBuf;
use std::time::Duration;

use bulkhead_plan::Plan;
use bulkhead_plan::secret::{Secret, Source};
use serde_json::{Value, json};

/// A plan as JSON, without the value of any variable or secret. A limit of `null` is lifted.
pub fn describe(plan: &Plan) -> Value {
    let (limits, network) = (&plan.limits, &plan.network);
    let paths =
        |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>();
    let workspace = plan.workspace.as_ref().map(
        |w| json!({"path": w.path.to_string_lossy(), "mode": w.mode, "allow_broad": w.allow_broad}),
    );
    let mounts = plan.mounts.iter().map(|mount| {
        let (source, target) = (mount.source.to_string_lossy(), mount.target.to_string_lossy());
        json!({"source": source, "target": target, "access": mount.access})
    });
    json!({
        "version": 1,
        "name": plan.name,
        "tier": plan.tier,
        "profile": plan.profile,
        "image": plan.image,
        "gpu": plan.gpu,
        "require": plan.require,
        "limits": {
            "memory_bytes": limits.memory,
            "memory_soft_bytes": limits.memory_soft,
            "cpus": limits.millicpus.map(|quota| f64::from(quota) / 1000.0),
            "cpu_weight": limits.cpu_weight,
            "pids": limits.pids,
            "io_read_bytes": limits.io_read,
            "io_write_bytes": limits.io_write,
            "timeout_ms": limits.timeout.and_then(millis),
            "tmpfs_bytes": limits.tmpfs_bytes(),
            "disk_bytes": limits.disk,
            "lifetime_ms": limits.lifetime.and_then(millis),
            "idle_ms": limits.idle.and_then(millis),
            "reveal": limits.reveal,
            "required": limits.required,
        },
        "workspace": workspace,
        "files": {
            "hide": plan.hide,
            "mounts": mounts.collect::<Vec<_>>(),
            "volumes": plan.volumes,
            "toolchains": plan.toolchains,
            "policies": paths(&plan.policy_files),
        },
        "tools": plan.offered.as_ref().unwrap_or(&plan.tools),
        "parent": plan.parent,
        "browser": {
            "engine": plan.browser.engine,
            "path": plan.browser.program.as_ref().map(|it| it.to_string_lossy()),
            "identity": plan.browser.identity,
            "download_bytes": plan.browser.download_bytes,
        },
        "env": {"names": plan.env.keys().collect::<Vec<_>>()},
        "process": {"tracing": plan.tracing, "workdir": plan.workdir.as_ref().map(|it| it.to_string_lossy())},
        "network": {
            "allow": network.allow,
            "deny": network.deny,
            "resolve": network.resolve,
            "ca": paths(&network.ca),
            "publish": network.publish,
            "host_ports": network.host_ports,
            "proxy": if network.ignore_proxy { "none" } else { "env" },
            "inspect": if network.inspect_all { "all" } else { "needed" },
            "rules": network.rules,
            "private": network.private,
            "after_private": network.after_private,
            "blocked_pages": network.blocked_pages,
        },
        "secrets": network.secrets.iter().map(secret_json).collect::<Vec<_>>(),
        "logins": network.logins,
        "desktop": {"screen": plan.screen},
        "audit": {"queries": network.record_queries, "bodies": network.record_bodies},
    })
}

fn millis(time: Duration) -> Option<u64> {
    u64::try_from(time.as_millis()).ok()
}

fn secret_json(secret: &Secret) -> Value {
    let source = match &secret.source {
        Source::Vault(name) => json!({"vault": name}),
        Source::Env(name) => json!({"env": name}),
        Source::File(path) => json!({"file": path.to_string_lossy()}),
        Source::Command { words, refresh } => {
            json!({"command": words, "refresh_ms": refresh.map(millis)})
        }
        _ => Value::Null,
    };
    let rate = |(count, window)| json!({"requests": count, "window_ms": millis(window)});
    json!({
        "name": secret.name,
        "hosts": secret.hosts,
        "source": source,
        "optional": secret.optional,
        "headers": secret.headers,
        "query": secret.query,
        "prefix": secret.prefix,
        "database_tls": secret.database_tls,
        "requests": secret.budget.requests,
        "rate": secret.budget.rate.map(rate),
        "expires_ms": secret.budget.expires.map(millis),
    })
}
