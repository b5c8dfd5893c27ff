//! Kubernetes' kinds, and its rules for what a container inherits.

use serde_json::{Value, json};

use crate::support::Host;
use crate::{Findings, check, check_text, with_samples};

fn pod(mut spec: Value, mut container: Value) -> Value {
    (container["name"], container["image"]) = ("main".into(), "a".into());
    spec["containers"] = json!([container]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "labels": {"app": "a"}}, "spec": spec})
}

/// Each object is in a file of its own.
fn judge(objects: &[Value]) -> Findings {
    let host = Host::new();
    for (index, object) in objects.iter().enumerate() {
        host.write(&format!("{index}.json"), object.to_string());
    }
    host.write("strict.json", r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#);
    check(&host, ".")
}

#[test]
fn documents_and_init_containers_are_each_judged() {
    let findings = check(&with_samples(), "manifests.yaml");
    findings
        .expect("init container setup", "non-root=fail privileged=fail docker-socket=warn")
        .expect(
            "container main",
            "non-root=pass privileged=pass docker-socket=fail host-namespaces=fail cap-drop=fail",
        )
        .expect(
            "CronJob nightly, container job",
            "non-root=unknown host-namespaces=pass egress=unknown",
        );
    assert_eq!(findings.worst("main", "docker-socket")["line"], 34);
}

#[test]
fn every_kind_of_workload_is_found_also_in_lists() {
    let privileged = json!({"securityContext": {"privileged": true}});
    let template = json!({"spec": pod(json!({}), privileged.clone())["spec"]});
    let object = |kind, key: &str, body| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "x"}, key: body});
    let kinds = [
        "Deployment",
        "StatefulSet",
        "DaemonSet",
        "ReplicaSet",
        "ReplicationController",
        "Job",
        "Rollout",
    ];
    let mut items = kinds.map(|kind| object(kind, "spec", json!({"template": template}))).to_vec();
    items.push(object("CronJob", "spec", json!({"jobTemplate": {"spec": {"template": template}}})));
    items.push(object("PodTemplate", "template", template.clone()));
    items.push(object("Sandbox", "spec", json!({"podTemplate": template})));
    items.push(object("PodList", "items", json!([template])));
    items.push(pod(json!({"ephemeralContainers": [privileged]}), json!({})));
    let count = items.len();
    items.push(object("Service", "spec", json!({"ports": []})));
    let findings = check_text("all.json", &object("List", "items", items.into()).to_string());
    assert_eq!(findings.failed().iter().filter(|rule| **rule == "privileged").count(), count);
}

#[test]
fn a_container_inherits_from_its_pod_and_overrides_it() {
    let context = |value: Value| json!({"securityContext": value});
    let profile =
        |kind, name| context(json!({"seccompProfile": {"type": kind, "localhostProfile": name}}));
    for (spec, container, expected) in [
        (context(json!({"runAsUser": 0})), context(json!({"runAsUser": 1000})), "non-root=pass"),
        (context(json!({"runAsUser": 1000})), context(json!({"runAsUser": 0})), "non-root=fail"),
        (context(json!({"runAsNonRoot": true})), json!({}), "non-root=pass"),
        (
            context(json!({"runAsNonRoot": true})),
            context(json!({"runAsNonRoot": false})),
            "non-root=unknown",
        ),
        (context(json!({"readOnlyRootFilesystem": true})), json!({}), "read-only-root=fail"),
        (profile("Localhost", "profiles/strict.json"), json!({}), "seccomp=pass"),
        (profile("Localhost", "strict.json"), profile("Unconfined", ""), "seccomp=fail"),
        (profile("Localhost", "elsewhere.json"), json!({}), "seccomp=unknown"),
        (profile("RuntimeDefault", ""), json!({}), "seccomp=warn"),
        (json!({}), context(json!({"allowPrivilegeEscalation": false})), "no-new-privileges=pass"),
        (
            json!({}),
            context(
                json!({"allowPrivilegeEscalation": false, "capabilities": {"add": ["SYS_ADMIN"]}}),
            ),
            "no-new-privileges=fail",
        ),
        (
            json!({}),
            json!({"resources": {"limits": {"memory": "1Gi", "cpu": "500m"}}}),
            "limits=unknown",
        ),
        (
            json!({}),
            json!({"resources": {"requests": {"memory": "1Gi", "cpu": "500m"}}}),
            "limits=fail",
        ),
        (json!({"runtimeClassName": "kata-qemu"}), json!({}), "nested-sandbox=pass"),
        (json!({"hostNetwork": true}), json!({}), "egress=fail"),
        (context(json!({"appArmorProfile": {"type": "Unconfined"}})), json!({}), "apparmor=fail"),
        (json!({}), json!({"env": [{"name": "API_TOKEN", "value": "made-up"}]}), "secrets=fail"),
        (json!({}), json!({"env": [{"name": "API_TOKEN", "valueFrom": {}}]}), "secrets=pass"),
    ] {
        eprintln!("{spec} {container}");
        judge(&[pod(spec, container)]).expect("main", expected);
    }
}

#[test]
fn network_policies_count_across_files_and_add_up() {
    let policy = |namespace, selector: Value, types, egress: Value| {
        let spec = json!({"podSelector": selector, "policyTypes": [types], "egress": egress});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "n", "namespace": namespace}, "spec": spec})
    };
    let all = |egress| policy("default", json!({}), "Egress", egress);
    let selecting = |selector| policy("default", selector, "Egress", json!([]));
    for (policies, status) in [
        (vec![all(json!([]))], "pass"),
        (vec![all(json!([{"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}]))], "pass"),
        (vec![all(json!([{"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}]}]))], "fail"),
        (vec![all(json!([{"ports": [{"port": 53}]}]))], "warn"),
        (vec![all(json!([])), all(json!([{}]))], "fail"),
        (
            vec![
                selecting(json!({"matchLabels": {"app": "a"}})),
                all(json!([{"ports": [{"port": 443}]}])),
            ],
            "fail",
        ),
        (vec![selecting(json!({"matchLabels": {"app": "a"}}))], "pass"),
        (vec![selecting(json!({"matchLabels": {"app": "a", "tier": "b"}}))], "unknown"),
        (
            vec![selecting(
                json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]}),
            )],
            "unknown",
        ),
        (vec![policy("other", json!({}), "Egress", json!([]))], "unknown"),
        (vec![policy("default", json!({}), "Ingress", json!([]))], "unknown"),
    ] {
        eprintln!("{policies:?}");
        judge(&[&[pod(json!({}), json!({}))], &policies[..]].concat())
            .expect("main", &format!("egress={status}"));
    }
}

#[test]
fn a_limit_range_supplies_defaults_and_a_secret_is_plain_text() {
    let limits = json!({"limits": [{"type": "Container", "default": {"memory": "1Gi", "cpu": 1}}]});
    let range = json!({"apiVersion": "v1", "kind": "LimitRange", "spec": limits});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "data": {"a": "bWFkZS11cA=="}});
    judge(&[pod(json!({}), json!({})), range, secret])
        .expect("main", "limits=unknown")
        .expect("Secret s", "secrets=fail");
    judge(&[pod(json!({}), json!({}))]).expect("main", "limits=fail");
}
