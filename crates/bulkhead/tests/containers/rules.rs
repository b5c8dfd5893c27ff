//! Each rule, on a service that passes all that a file can, with one setting changed.

use serde_json::{Value, json};

use crate::support::Host;
use crate::{Findings, check, run};

fn sound() -> Value {
    json!({
        "image": "example/agent", "user": "1000", "cap_drop": ["ALL"], "read_only": true,
        "security_opt": ["no-new-privileges", "seccomp=profile.json", "apparmor=bulkhead"],
        "network_mode": "none", "mem_limit": "1g", "cpus": 1, "pids_limit": 9, "runtime": "runsc",
    })
}

fn judge(change: Value, profile: Value) -> (Host, Findings) {
    let (host, mut service) = (Host::new(), sound());
    service.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
    host.write("compose.yaml", json!({"services": {"agent": service}}).to_string());
    host.write("profile.json", profile.to_string());
    let findings = check(&host, "compose.yaml");
    (host, findings)
}

fn with(change: Value) -> (Host, Findings) {
    judge(change, json!({"defaultAction": "SCMP_ACT_ERRNO"}))
}

#[test]
fn a_sound_service_passes_all_that_a_file_can_show() {
    let (host, findings) = with(json!({}));
    let open: Vec<_> = findings.0.iter().filter(|own| own["status"] != "pass").collect();
    assert_eq!(
        (findings.0.len(), open.len(), &open[0]["rule"]),
        (15, 1, &json!("runtime-version"))
    );
    assert_eq!(run(&host, "check compose.yaml").code, 0);
    assert_eq!(run(&host, "check --fail-on unknown compose.yaml").code, 1);
}

#[test]
fn each_setting_moves_its_rule() {
    for (change, expected) in [
        (json!({"user": "0:1000"}), "non-root=fail"),
        (json!({"user": "root"}), "non-root=fail"),
        (json!({"user": "4294967296"}), "non-root=fail"),
        (json!({"user": "999"}), "non-root=warn"),
        (json!({"user": "app"}), "non-root=unknown"),
        (json!({"user": null}), "non-root=unknown"),
        (json!({"user": "${NOT_SET}"}), "non-root=unknown"),
        (json!({"cap_drop": ["NET_RAW"]}), "cap-drop=fail"),
        (json!({"cap_add": ["cap_sys_admin"]}), "cap-drop=fail"),
        (json!({"cap_add": ["CHOWN"]}), "cap-drop=warn"),
        (json!({"cap_add": ["NET_BIND_SERVICE"], "cap_drop": ["all"]}), "cap-drop=pass"),
        (
            json!({"security_opt": ["no-new-privileges=false"]}),
            "no-new-privileges=fail seccomp=fail apparmor=unknown",
        ),
        (
            json!({"security_opt": ["seccomp:unconfined", "apparmor:unconfined"]}),
            "seccomp=fail apparmor=fail",
        ),
        (json!({"security_opt": ["seccomp=missing.json"]}), "seccomp=unknown"),
        (json!({"read_only": "False"}), "read-only-root=fail"),
        (json!({"volumes": ["/var/run/docker.sock:/x:ro"]}), "docker-socket=fail"),
        (json!({"volumes": ["/var/lib/../run/:/x"]}), "docker-socket=fail"),
        (
            json!({"volumes": [{"type": "bind", "source": "/run/user/5/podman", "target": "/x"}]}),
            "docker-socket=fail",
        ),
        (json!({"volumes": ["${NOT_SET}:/x"]}), "docker-socket=unknown host-paths=unknown"),
        (json!({"volumes_from": ["container:other"]}), "docker-socket=unknown"),
        (json!({"use_api_socket": true}), "docker-socket=fail"),
        (json!({"environment": {"DOCKER_HOST": "tcp://dind:2375"}}), "docker-socket=fail"),
        (json!({"network_mode": null}), "egress=fail"),
        (json!({"network_mode": "host"}), "egress=fail host-namespaces=fail"),
        (json!({"network_mode": "container:other"}), "egress=unknown host-namespaces=unknown"),
        (json!({"pids_limit": -1}), "limits=fail"),
        (json!({"mem_limit": 0}), "limits=fail"),
        (json!({"cpus": null}), "limits=fail"),
        (json!({"cpus": null, "cpu_quota": 5000}), "limits=pass"),
        (json!({"runtime": "runc"}), "nested-sandbox=unknown"),
        (json!({"privileged": true}), "privileged=fail cap-drop=fail seccomp=fail"),
        (json!({"privileged": "${NOT_SET}"}), "privileged=unknown cap-drop=unknown"),
        (json!({"ipc": "host"}), "host-namespaces=fail"),
        (json!({"volumes": ["~/.ssh:/keys:ro"]}), "host-paths=fail"),
        (json!({"volumes": ["/usr/bin:/tools"]}), "host-paths=fail"),
        (
            json!({"volumes": ["/usr/bin:/tools:ro", "./src:/src", "/etc/localtime:/t:ro"]}),
            "host-paths=pass",
        ),
        (json!({"devices": ["/dev/sda:/dev/disk"]}), "host-paths=fail"),
        (json!({"environment": ["DB_PASSWORD=made-up"]}), "secrets=fail"),
        (json!({"environment": ["DB=postgres://app:made-up@db/app"]}), "secrets=fail"),
        (json!({"command": "serve --api-key made-up"}), "secrets=fail"),
        (
            json!({"environment": ["DB_PASSWORD=${DB_PASSWORD}", "TOKEN_FILE=/run/x", "API_KEY"]}),
            "secrets=pass",
        ),
        (json!({"env_file": "missing.env"}), "secrets=unknown"),
    ] {
        eprintln!("{change}");
        with(change).1.expect("agent", expected);
    }
}

#[test]
fn a_link_does_not_hide_a_mount() {
    let (host, findings) = with(json!({"volumes": ["./data:/data"]}));
    findings.expect("agent", "host-paths=pass");
    host.link("data", "/etc");
    check(&host, "compose.yaml").expect("agent", "host-paths=fail");
}

#[test]
fn a_seccomp_profile_is_judged_by_what_it_lets_through() {
    let calls = ["ptrace", "keyctl", "add_key", "unshare", "mount", "pivot_root", "chroot"];
    let refuse = |names: &[&str]| json!({"names": names, "action": "SCMP_ACT_ERRNO"});
    let masked = |action, value| json!({"names": ["clone"], "action": action, "args": [{"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": 0x1000_0000, "valueTwo": value}]});
    let allow =
        |name, more: Value| json!({"names": [name], "action": "SCMP_ACT_ALLOW", "includes": more});
    let mut cases = vec![
        (
            "ALLOW",
            json!([refuse(&calls), refuse(&["clone3"]), masked("SCMP_ACT_ERRNO", 0x1000_0000)]),
            "pass",
        ),
        ("ALLOW", json!([refuse(&calls), masked("SCMP_ACT_ERRNO", 0x1000_0000)]), "fail"),
        ("ALLOW", json!([refuse(&calls), refuse(&["clone3"])]), "fail"),
        ("LOG", json!([]), "fail"),
        ("ERRNO", json!([masked("SCMP_ACT_ALLOW", 0)]), "pass"),
        ("ERRNO", json!([allow("clone", json!({}))]), "fail"),
        ("ERRNO", json!([allow("mount", json!({"caps": ["CAP_SYS_ADMIN"]}))]), "pass"),
        ("ERRNO", json!([allow("ptrace", json!({"minKernel": "4.8"}))]), "fail"),
        ("ERRNO", json!([{"names": ["mount"], "action": "SCMP_ACT_NOTIFY"}]), "unknown"),
    ];
    cases.extend(calls.map(|call| ("ERRNO", json!([allow(call, json!({}))]), "fail")));
    for (default, rules, status) in cases {
        eprintln!("{default} {rules}");
        let profile = json!({"defaultAction": format!("SCMP_ACT_{default}"), "syscalls": rules});
        judge(json!({}), profile).1.expect("agent", &format!("seccomp={status}"));
    }
}

#[test]
fn a_waiver_needs_a_reason_and_keeps_the_finding_in_sight() {
    let (host, _) = with(json!({"user": "0"}));
    assert_eq!(run(&host, "check compose.yaml").code, 1);
    assert!(
        run(&host, "check compose.yaml --waive non-root=legacy").ok().contains("reason: legacy")
    );
    assert_eq!(run(&host, "check compose.yaml --waive egress=other").code, 1);
    run(&host, "check compose.yaml --waive non-root").refused("needs a reason");
    run(&host, "check compose.yaml --waive nonroot=x").refused("is not a rule");

    let (host, findings) =
        with(json!({"user": "0", "labels": {"bulkhead.waive.non-root": "legacy"}}));
    assert_eq!(
        findings.expect("agent", "non-root=fail").worst("agent", "non-root")["waived"],
        "legacy"
    );
    let sarif: Value =
        serde_json::from_str(run(&host, "check compose.yaml --sarif").clean()).unwrap();
    let result = &sarif["runs"][0]["results"][0];
    assert_eq!(
        (&sarif["version"], &result["ruleId"], &result["level"]),
        (&json!("2.1.0"), &json!("non-root"), &json!("error"))
    );
    assert_eq!(result["suppressions"][0]["justification"], "legacy");
    let place = json!({"artifactLocation": {"uri": "compose.yaml"}, "region": {"startLine": 1}});
    assert_eq!(result["locations"][0]["physicalLocation"], place);
}
