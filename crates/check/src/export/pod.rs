//! Kubernetes objects: the sandbox's pod, and a gateway pod that is all its NetworkPolicy lets it
//! reach. A sidecar would share the sandbox's network, so nothing could force traffic through it.

use bulkhead_jail::{GID, UID};
use bulkhead_plan::Tier;
use serde_json::{Value, json};

use super::{
    GATEWAY_MEMORY_MIB, HOME, PROFILE_FILE, PROXY_PORT, SCRATCH, Sandbox, proxy_variables,
    unless_empty,
};

/// In the order in which to create them: a pod comes after what confines it.
pub(super) fn objects(sandbox: &Sandbox<'_>) -> Vec<Value> {
    let (name, words) = (sandbox.name(), sandbox.gateway());
    let gateway = format!("{name}-gateway");
    let port = json!([{"protocol": "TCP", "port": PROXY_PORT}]);
    let to_gateway = words
        .as_ref()
        .map(|_| json!([{"to": [{"podSelector": selector(&gateway)}], "ports": port}]));
    let confinement = json!({"podSelector": selector(&name), "policyTypes": ["Ingress", "Egress"], "egress": to_gateway});
    let mut objects = vec![object("networking.k8s.io/v1", "NetworkPolicy", &name, confinement)];
    if let Some(words) = &words {
        let from_sandbox = json!([{"from": [{"podSelector": selector(&name)}], "ports": port}]);
        let door = json!({"podSelector": selector(&gateway), "policyTypes": ["Ingress"], "ingress": from_sandbox});
        objects.push(object("networking.k8s.io/v1", "NetworkPolicy", &gateway, door));
        objects.push(object(
            "v1",
            "Service",
            &gateway,
            json!({"selector": labels(&gateway), "ports": port}),
        ));
        objects.push(gateway_pod(sandbox, &gateway, words));
    }
    objects.push(agent_pod(sandbox, &name, words.map(|_| &*gateway)));
    objects
}

fn labels(name: &str) -> Value {
    json!({"app.kubernetes.io/name": name, "app.kubernetes.io/part-of": "bulkhead"})
}

fn selector(name: &str) -> Value {
    json!({"matchLabels": labels(name)})
}

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels(name)}, "spec": spec})
}

/// Kubernetes would take `$(NAME)` for a variable.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn pod(sandbox: &Sandbox<'_>, name: &str, mut container: Value) -> Value {
    container["securityContext"] = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
    });
    let context = json!({
        "runAsNonRoot": true, "runAsUser": UID, "runAsGroup": GID,
        "seccompProfile": {"type": "Localhost", "localhostProfile": PROFILE_FILE},
        "appArmorProfile": sandbox.apparmor().map(|name| json!({"type": "Localhost", "localhostProfile": name})),
    });
    object(
        "v1",
        "Pod",
        name,
        json!({"automountServiceAccountToken": false, "securityContext": context, "containers": [container]}),
    )
}

fn gateway_pod(sandbox: &Sandbox<'_>, name: &str, words: &[String]) -> Value {
    let container = json!({
        "name": "gateway",
        "image": sandbox.gateway_image.unwrap_or(concat!("localhost/bulkhead:", env!("CARGO_PKG_VERSION"))),
        "command": ["bulkhead"],
        "args": words,
        "ports": [{"containerPort": PROXY_PORT}],
        "resources": {"limits": {"memory": format!("{GATEWAY_MEMORY_MIB}Mi"), "cpu": "1"}, "requests": {"cpu": "50m"}},
    });
    let mut pod = pod(sandbox, name, container);
    pod["metadata"]["annotations"] =
        json!({"bulkhead.waive.egress": "it is the gateway, which enforces the allowlist"});
    pod
}

fn agent_pod(sandbox: &Sandbox<'_>, name: &str, gateway: Option<&str>) -> Value {
    let limits = &sandbox.plan.limits;
    let mut variables = sandbox.variables();
    variables.values_mut().for_each(|value| *value = literal(value));
    // The Service's address comes from the kubelet, so the pod needs no DNS, which could leak.
    let host =
        gateway.map(|name| format!("$({}_SERVICE_HOST)", name.to_uppercase().replace('-', "_")));
    variables.extend(host.as_deref().map(proxy_variables).unwrap_or_default());
    let assigned = variables.iter().map(|(name, value)| json!({"name": name, "value": value}));
    let passed = sandbox.passed.iter().filter(|key| !variables.contains_key(*key));
    let passed = passed.map(|key| json!({"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": true}}}));
    let volume = |folder: &str| folder[1..].replace('/', "-");
    let container = json!({
        "name": "agent",
        "image": sandbox.image,
        "args": unless_empty(sandbox.command.iter().map(|word| literal(word))),
        "workingDir": HOME,
        "env": assigned.chain(passed).collect::<Vec<_>>(),
        "volumeMounts": SCRATCH.map(|folder| json!({"name": volume(folder), "mountPath": folder})),
        "resources": {
            "limits": {"memory": limits.memory.map(quantity), "cpu": limits.millicpus.map(|millis| format!("{millis}m"))},
            "requests": limits.memory_soft.map(|bytes| json!({"memory": quantity(bytes)})),
        },
    });
    let mut pod = pod(sandbox, name, container);
    let (spec, size) = (&mut pod["spec"], quantity(limits.tmpfs_bytes()));
    spec["volumes"] = json!(SCRATCH.map(|folder| json!({"name": volume(folder), "emptyDir": {"medium": "Memory", "sizeLimit": size}})));
    spec["restartPolicy"] = "Never".into();
    spec["activeDeadlineSeconds"] =
        json!(limits.timeout.map(|time| time.as_millis().div_ceil(1000) as u64));
    spec["runtimeClassName"] = json!((sandbox.plan.tier == Tier::Gvisor).then_some("gvisor"));
    pod
}

fn quantity(bytes: u64) -> String {
    if bytes.is_multiple_of(1 << 20) { format!("{}Mi", bytes >> 20) } else { bytes.to_string() }
}
