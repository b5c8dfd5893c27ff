//! Exported and hardened manifests, before a real Kubernetes API server.

use crate::support::installed;
use crate::{check, run, with_samples};

/// Runs in network and PID namespaces of its own, so it reaches nothing and leaves nothing.
const SCRIPT: &str = r#"
set -eu
ip link set lo up
openssl genrsa -out key.pem 2048 2>/dev/null
echo 'test,admin,admin,system:masters' > tokens.csv
etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --token-auth-file tokens.csv \
  --bind-address 127.0.0.1 --advertise-address 192.0.2.1 --endpoint-reconciler-type none \
  --service-cluster-ip-range 198.51.100.0/24 --service-account-issuer test \
  --service-account-key-file key.pem --service-account-signing-key-file key.pem >api.log 2>&1 &
k() { kubectl --server https://127.0.0.1:6443 --insecure-skip-tls-verify --token test "$@"; }
until k get --raw /readyz >/dev/null 2>&1; do
  if ! kill -0 $! || [ $SECONDS -gt 120 ]; then tail api.log >&2; exit 1; fi
  sleep 0.2
done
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

    host.write("cluster.sh", SCRIPT);
    let tools = installed("test-conda/bin");
    let ran = host.outside(&format!(
        "PATH={}:$PATH unshare -rnp --kill-child bash cluster.sh",
        tools.display()
    ));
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
