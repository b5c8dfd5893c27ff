//! Exported and hardened manifests, before a real Kubernetes API server.

use crate::support::Ran;
use crate::support::kube::Cluster;
use crate::{check, run, with_samples};

const SCRIPT: &str = r#"
set -eu
k() { kubectl "$@"; }
k create namespace strict
k label namespace strict pod-security.kubernetes.io/{enforce,warn}=restricted
k -n strict create serviceaccount default
k -n strict create --warnings-as-errors -f open/pod.yaml -f closed/pod.yaml
k create -f manifests.yaml
sed 's/allowPrivilegeEscalation: false/allowPrivilegeEscalation: true/' closed/pod.yaml |
  k -n strict create --dry-run=server -f - 2>&1 || true
"#;

#[test]
fn the_api_server_admits_the_pods_under_the_restricted_standard() {
    let host = with_samples();
    run(&host, "export pod --out open --allow example.com --env API_KEY --timeout 1m").ok();
    run(&host, "export pod --out closed --name 1st_Try. --profile dev -- true").ok();
    run(&host, "harden --write manifests.yaml").ok();
    let findings = check(&host, "open");
    findings.expect(
        "container agent",
        "non-root=pass cap-drop=pass seccomp=pass egress=pass read-only-root=pass",
    );
    assert_eq!(findings.failed(), [""; 0]);

    let cluster = Cluster::start();
    let ran = Ran::of(cluster.command("bash").current_dir(&host.project).args(["-c", SCRIPT]));
    for line in [
        "pod/agent created",
        "pod/agent-gateway created",
        "pod/agent-1st-try created",
        "deployment.apps/agent created",
        "violates PodSecurity \"restricted",
    ] {
        assert!(ran.ok().contains(line), "no {line:?} in {ran:?}");
    }
}
