//! `bulkhead doctor`.

use serde_json::Value;

use crate::support::{Host, each_caller};

#[test]
fn doctor_agrees_with_the_report_of_a_run() {
    each_caller(|host| {
        let found: Value =
            serde_json::from_str(host.outside("bulkhead doctor --json").clean()).unwrap();
        let check = |name: &str| {
            found["checks"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
        };
        let (_, report) = host.report("", "true");
        for (layer, state) in report["layers"].as_object().unwrap() {
            assert_eq!(&check(layer)["state"], state, "{layer}");
        }
        assert_eq!(check("cgroups")["fix"].is_string(), check("cgroups")["state"] != "enforced");
        assert!(check("egress")["state"] == "enforced" && found["ready"] == true);
    });
}

#[test]
fn doctor_names_the_fix_where_no_sandbox_can_run() {
    let ran = Host::new().run("--mount ../bin/bulkhead:/bulkhead", "/bulkhead doctor");
    assert_eq!(ran.code, 1);
    assert!(
        ran.stdout.starts_with("namespaces    missing") && ran.stdout.contains("fix: "),
        "{ran:?}"
    );
}
