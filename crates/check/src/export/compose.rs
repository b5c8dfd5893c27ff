//! A Compose file: the sandbox on an internal network, with the gateway as its only neighbour.

use bulkhead_jail::{GID, UID};
use bulkhead_plan::Tier;
use serde_json::{Map, Value, json};

use super::{GATEWAY_MEMORY_MIB, PROFILE_FILE, Sandbox, proxy_variables, text, unless_empty};

pub(super) fn file(sandbox: &Sandbox<'_>) -> Value {
    let (name, words) = (sandbox.name(), sandbox.gateway());
    let gateway_name = format!("{name}-gateway");
    let mut services = Map::new();
    services.insert(name, agent(sandbox, words.as_ref().map(|_| &*gateway_name)));
    services.extend(words.as_ref().map(|words| (gateway_name, gateway(sandbox, words))));
    // Without an address on the bridge, the host's own services are out of reach too.
    let inside = json!({"internal": true, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}});
    json!({"services": services, "networks": words.map(|_| json!({"inside": inside, "outside": {}}))})
}

/// Compose would take a `$` for a variable.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn confined(sandbox: &Sandbox<'_>, settings: Value) -> Value {
    let apparmor = sandbox.apparmor().map(|name| format!("apparmor={name}"));
    let mut service = json!({
        "user": format!("{UID}:{GID}"),
        "cap_drop": ["ALL"],
        "read_only": true,
        "security_opt": ["no-new-privileges:true", format!("seccomp=./{PROFILE_FILE}"), apparmor],
        "init": true,
    });
    settings
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| service[key] = value.clone());
    service
}

fn bind(source: &str, target: &str, read_only: bool) -> Value {
    json!({"type": "bind", "source": literal(source), "target": literal(target), "read_only": read_only})
}

fn agent(sandbox: &Sandbox<'_>, gateway: Option<&str>) -> Value {
    let limits = &sandbox.plan.limits;
    let mut variables = sandbox.variables();
    variables.extend(gateway.map(proxy_variables).unwrap_or_default());
    let assigned = variables.iter().map(|(name, value)| format!("{name}={}", literal(value)));
    let passed = sandbox.passed.iter().filter(|name| !variables.contains_key(*name)).cloned();
    let tmpfs = |folder| format!("{folder}:exec,mode=1777,size={}", limits.tmpfs_bytes());
    let settings = json!({
        "image": literal(sandbox.image),
        "command": unless_empty(sandbox.command.iter().map(|word| literal(word))),
        "working_dir": literal(&sandbox.working_folder()),
        "environment": assigned.chain(passed).collect::<Vec<_>>(),
        "volumes": unless_empty(sandbox.binds().iter().map(|own| bind(&own.source, &own.target, own.read_only))),
        "tmpfs": sandbox.scratch().into_iter().map(tmpfs).collect::<Vec<_>>(),
        "mem_limit": limits.memory,
        "memswap_limit": limits.memory,
        "mem_reservation": limits.memory_soft,
        "cpus": limits.millicpus.map(|millis| f64::from(millis) / 1000.0),
        "cpu_shares": super::oci::shares(limits.cpu_weight),
        "pids_limit": limits.pids,
        "runtime": (sandbox.plan.tier == Tier::Gvisor).then_some("runsc"),
        "network_mode": gateway.is_none().then_some("none"),
        "networks": gateway.map(|_| ["inside"]),
        "depends_on": gateway.map(|name| [name]),
    });
    confined(sandbox, settings)
}

/// The binary is static, so it runs in any image.
fn gateway(sandbox: &Sandbox<'_>, words: &[String]) -> Value {
    let is_mounted = sandbox.gateway_image.is_none();
    let settings = json!({
        "image": literal(sandbox.gateway_image.unwrap_or(sandbox.image)),
        "volumes": is_mounted.then(|| [bind(&text(sandbox.program), "/bulkhead", true)]),
        "entrypoint": [if is_mounted { "/bulkhead" } else { "bulkhead" }],
        "command": words,
        "networks": ["inside", "outside"],
        "mem_limit": GATEWAY_MEMORY_MIB << 20,
        "cpus": 1,
        "pids_limit": 64,
        "labels": {"bulkhead.waive.egress": "it is the gateway, which enforces the allowlist"},
    });
    confined(sandbox, settings)
}
