//! The Helm chart, before Helm and a real API server.

use crate::cluster::Cluster;
use crate::support::Ran;

#[test]
fn a_pod_reaches_its_leases_and_its_own_secret_and_nothing_else() {
    let (cluster, release) = (Cluster::shared(), Cluster::shared().install("least"));
    release.kubectl("create secret generic other --from-literal a=b").ok();
    let (leases, core) = ("/apis/coordination.k8s.io/v1", "/api/v1");
    let here = format!("namespaces/{}", release.namespace);
    let status = |method: &str, path: &str, body: &str| {
        let mut curl = cluster.site.command("curl");
        curl.args(["-s", "-o", "/dev/null", "-w", "%{http_code}", "-X", method, "--json", body]);
        curl.arg("--cacert").arg(cluster.authority()).args(["--oauth2-bearer", &release.token]);
        Ran::of(curl.arg(format!("https://{}{path}", cluster.address()))).ok().to_owned()
    };
    let named = |name: &str| format!(r#"{{"metadata": {{"name": "{name}"}}}}"#);
    for (method, path, body, expected) in [
        ("POST", format!("{leases}/{here}/leases"), named("a"), "201"),
        ("GET", format!("{leases}/{here}/leases"), named(""), "200"),
        ("GET", format!("{leases}/namespaces/kube-system/leases"), named(""), "403"),
        ("GET", format!("{core}/{here}/secrets/least-state"), named(""), "200"),
        ("PUT", format!("{core}/{here}/secrets/least-state"), named("least-state"), "200"),
        (
            "GET",
            format!("{core}/{here}/secrets?fieldSelector=metadata.name=least-state"),
            named(""),
            "200",
        ),
        ("DELETE", format!("{core}/{here}/secrets/least-state"), named(""), "403"),
        ("GET", format!("{core}/{here}/secrets"), named(""), "403"),
        ("GET", format!("{core}/{here}/secrets/other"), named(""), "403"),
        ("PUT", format!("{core}/{here}/secrets/other"), named("other"), "403"),
        ("POST", format!("{core}/{here}/secrets"), named("new"), "403"),
        ("GET", format!("{core}/{here}/pods"), named(""), "403"),
        ("POST", format!("{core}/{here}/pods"), named("new"), "403"),
        ("PUT", format!("{core}/{here}/configmaps/least-policy"), named("least-policy"), "403"),
    ] {
        assert_eq!(status(method, &path, &body), expected, "{method} {path}");
    }
}
