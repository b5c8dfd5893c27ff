//! The Helm chart, before Helm and a real API server.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::cluster::{CHART, Cluster, EVERY_OPTION, fresh};
use crate::support::{Host, Ran, installed};

/// Runs `helm`, with no cluster. The chart follows the words.
fn helm(host: &Host, words: &str) -> Ran {
    let mut helm = host.command(installed("test-conda/bin/helm"));
    Ran::of(helm.args(words.split_whitespace()).arg(CHART))
}

/// What the API server would store for these values, by `KIND/NAME`. It may not even warn.
fn admitted(words: &str) -> BTreeMap<String, Value> {
    let host = Host::new();
    let all = host.write("all.yaml", helm(&host, &format!("template {words} bulkhead")).clean());
    let create = "create --dry-run=server --validate=strict --warnings-as-errors -o json -f";
    let stored = Cluster::shared().kubectl(&format!("{create} {}", all.display()));
    let objects = serde_json::Deserializer::from_str(stored.clean()).into_iter::<Value>();
    let key = |it: &Value| format!("{}/{}", it["kind"], it["metadata"]["name"]).replace('"', "");
    objects.map(Result::unwrap).map(|it| (key(&it), it)).collect()
}

#[test]
fn helm_finds_no_fault_and_the_chart_has_the_programs_version() {
    let host = Host::new();
    helm(&host, "lint --strict").ok();
    helm(&host, &format!("lint --strict -f {EVERY_OPTION}")).ok();
    let version = format!("appVersion: {}", env!("CARGO_PKG_VERSION"));
    assert!(helm(&host, "show chart").ok().contains(&version));
}

#[test]
fn the_api_server_accepts_the_defaults() {
    let all = admitted("");
    let expected = "ConfigMap/bulkhead-policy NetworkPolicy/bulkhead PodDisruptionBudget/bulkhead \
                    Role/bulkhead RoleBinding/bulkhead Secret/bulkhead-state Service/bulkhead \
                    Service/bulkhead-pods ServiceAccount/bulkhead StatefulSet/bulkhead";
    assert_eq!(Vec::from_iter(all.keys()), Vec::from_iter(expected.split(' ')));

    let set = &all["StatefulSet/bulkhead"]["spec"];
    let (pod, labels) = (&set["template"]["spec"], &set["selector"]["matchLabels"]);
    // The API server drops the fields of a feature that is off, with no word.
    assert_eq!(pod["hostUsers"], false);
    assert_eq!(pod["containers"][0]["securityContext"]["procMount"], "Unmasked");
    assert_eq!(set["volumeClaimTemplates"][0]["metadata"]["name"], "state");
    assert_eq!(&all["Service/bulkhead"]["spec"]["selector"], labels);
    let port = |number| json!([{"port": number, "protocol": "TCP"}]);
    let peers = json!({"ports": port(8701), "from": [{"podSelector": {"matchLabels": labels}}]});
    let policy = &all["NetworkPolicy/bulkhead"]["spec"];
    assert_eq!(policy["ingress"], json!([{"ports": port(8700)}, peers]));
    assert_eq!(&policy["podSelector"]["matchLabels"], labels);
}

#[test]
fn the_api_server_accepts_every_option() {
    let all = admitted(&format!("-f {EVERY_OPTION}"));
    let set = &all["StatefulSet/bulkhead"]["spec"];
    let pod = &set["template"]["spec"];
    let limits = json!({"cpu": "16", "memory": "64Gi", "devices.kubevirt.io/kvm": "1", "nvidia.com/gpu": "2"});
    assert_eq!(pod["containers"][0]["resources"]["limits"], limits);
    assert_eq!(pod["runtimeClassName"], "bulkhead");
    assert_eq!(pod["terminationGracePeriodSeconds"], 330);
    let args = pod["containers"][0]["args"].as_array().unwrap();
    for word in ["--drain-time=300s", "--template=science=python:3.13-slim"] {
        assert!(args.contains(&word.into()), "no {word} in {args:?}");
    }
    let hosts = &all["Ingress/bulkhead"]["spec"]["tls"][0]["hosts"];
    assert_eq!(hosts, &json!(["api.example.com", "*.ports.example.net"]));
    let scaler = &all["HorizontalPodAutoscaler/bulkhead"]["spec"];
    assert_eq!(scaler["metrics"].as_array().unwrap().len(), 3);
    assert_eq!(scaler["behavior"]["scaleDown"]["selectPolicy"], "Max");
}

#[test]
fn switches_work_alone_and_without_a_store_the_fleet_does_not_shrink() {
    let all = admitted(
        "--set autoscaling.enabled=true,ingress.enabled=true,persistence.enabled=false,ipv6=true \
         --set networkPolicy.enabled=false,disruptionBudget.enabled=false,resources=null \
         --set secrets=null,podLabels=null,nodeSelector=null",
    );
    let scaler = &all["HorizontalPodAutoscaler/bulkhead"]["spec"];
    assert_eq!(scaler["behavior"]["scaleDown"]["selectPolicy"], "Disabled");
    assert!(all.contains_key("Ingress/bulkhead") && !all.contains_key("NetworkPolicy/bulkhead"));
    assert_eq!(all["StatefulSet/bulkhead"]["spec"]["volumeClaimTemplates"], Value::Null);
}

#[test]
fn bad_values_are_refused_by_name() {
    let host = Host::new();
    let bad = [
        ("replica=3", "'replica'"),
        ("replicas=-1", "/replicas"),
        ("autoscaling.enable=true", "'enable'"),
        ("store.url=https://bucket", "/store/url"),
        ("persistence.size=10GB", "/persistence/size"),
        ("server.prices.hour=1", "'hour'"),
        ("server.domain=*.example.com", "/server/domain"),
        ("security.privileged=true", "'privileged'"),
        ("security.runAsUser=65536", "/security/runAsUser"),
        ("security.seccompProfile.type=RuntimeDefault", "/security/seccompProfile/type"),
        ("security.appArmorProfile.type=Localhost", "'localhostProfile'"),
    ];
    let refusal = helm(&host, &format!("template --set {}", bad.map(|it| it.0).join(",")));
    bad.iter().for_each(|(_, place)| refusal.fails(place));
    let scaling = "template --set autoscaling.enabled=true,autoscaling.maxReplicas";
    helm(&host, &format!("{scaling}=2")).fails("minReplicas is above");
    helm(&host, &format!("{scaling}=3")).ok();
}

#[test]
fn an_upgrade_keeps_the_fleets_key_and_a_new_policy_replaces_the_pods() {
    let (cluster, namespace) = (Cluster::shared(), fresh("upgrade"));
    let helm = |words: &str| {
        let mut helm = cluster.command("helm");
        Ran::of(helm.args(words.split(' ')).args(["-n", &namespace]))
    };
    let kubectl = |words: &str| cluster.kubectl(&format!("-n {namespace} {words}")).ok().to_owned();
    let install = format!(
        "upgrade --install --create-namespace --disable-openapi-validation bulkhead {CHART}"
    );
    let checksum = || kubectl("get sts/bulkhead -o jsonpath={.spec.template.metadata.annotations}");
    assert!(helm(&install).ok().contains("exec bulkhead-0 -- bulkhead token create"));
    kubectl(r#"patch secret/bulkhead-state -p {"data":{"key":"a2VwdA=="}}"#);
    let before = checksum();
    helm(&format!("{install} --set policy=profile='dev'")).ok();
    assert_ne!(checksum(), before);
    helm("uninstall bulkhead").ok();
    helm(&install).ok();
    assert_eq!(kubectl("get secret/bulkhead-state -o jsonpath={.data.key}"), "a2VwdA==");
}

/// docs/helm.md gives the reason for each.
#[test]
fn check_finds_only_what_a_server_of_sandboxes_needs() {
    let host = Host::new();
    host.write("all.yaml", helm(&host, "template bulkhead").clean());
    let containerfile = concat!(env!("CARGO_MANIFEST_DIR"), "/../../Containerfile");
    let report = Ran::of(host.bulkhead("check --json all.yaml").arg(containerfile));
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    let rules = |status: &str| -> Vec<_> {
        let all = report["findings"].as_array().unwrap().iter();
        all.filter(|it| it["status"] == status).map(|it| it["rule"].as_str().unwrap()).collect()
    };
    assert_eq!((rules("fail"), rules("warn")), (vec!["seccomp", "limits", "apparmor"], vec![]));
    for rule in ["privileged", "docker-socket", "host-paths", "host-namespaces", "non-root"] {
        assert!(rules("pass").contains(&rule), "{rule}: {report:#}");
    }
}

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
        // Over HTTP/2, an answer that comes before the body has been sent can reset the stream.
        curl.arg("--http1.1");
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
