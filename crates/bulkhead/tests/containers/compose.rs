//! Compose's rules for defaults, overrides, variables and inheritance, against Compose itself.

use crate::support::{Host, Ran};
use crate::{Findings, check, docker_compose, run, with_samples};

/// The findings are the same for the files, and for what `docker-compose config` makes of them.
#[track_caller]
fn agreed(host: &Host, ours: &str, theirs: &str) -> Findings {
    host.write(
        "../effective.json",
        docker_compose(host, &format!("{theirs} config --format json")).ok(),
    );
    let findings = check(host, ours);
    assert_eq!(findings.verdicts(), check(host, "../effective.json").verdicts());
    findings
}

#[test]
fn findings_have_the_place_of_the_setting() {
    let host = with_samples();
    let findings = agreed(&host, "compose.yaml", "");
    for (rule, line) in [("non-root", 11), ("privileged", 12), ("docker-socket", 17), ("limits", 8)]
    {
        let found = findings.worst("agent", rule);
        assert!(
            found["file"] == "compose.yaml" && found["line"] == line && found["fix"].is_string(),
            "{found}"
        );
    }
}

#[test]
fn overrides_variables_extends_and_include_agree_with_compose() {
    let host = with_samples();
    let findings = agreed(&host, "layered/compose.yaml", "--project-directory layered");
    findings
        .expect("overridden", "non-root=fail read-only-root=fail docker-socket=pass egress=pass limits=pass host-paths=fail")
        .expect("reset", "cap-drop=pass privileged=pass no-new-privileges=fail egress=pass host-paths=fail")
        .expect("extended", "non-root=warn cap-drop=pass read-only-root=pass host-namespaces=fail egress=fail limits=pass secrets=fail")
        .expect("db", "non-root=pass egress=pass");
    assert_eq!(
        findings.worst("overridden", "read-only-root")["file"],
        "layered/compose.override.yaml"
    );
    assert_eq!(check(&host, "layered/compose.override.yaml layered/compose.yaml"), findings);
}

#[test]
fn named_files_and_variables_agree_with_compose() {
    let host = with_samples();
    agreed(&host, "-f layered/compose.yaml", "-f layered/compose.yaml")
        .expect("overridden", "read-only-root=pass docker-socket=fail");
    host.write("other.env", "MEMORY=1g\nINTERNAL=1\n");
    let words = "-f layered/compose.yaml -f layered/compose.override.yaml --env-file other.env";
    agreed(&host, words, words)
        .expect("overridden", "non-root=pass")
        .expect("reset", "privileged=fail");

    let from_caller =
        Ran::of(host.bulkhead("check --json layered/compose.yaml").env("RUN_AS", "1234"));
    Findings::of(&from_caller).expect("overridden", "non-root=pass");
}

#[test]
fn a_fragment_is_judged_over_its_base_and_never_passes_alone() {
    let host = Host::new();
    host.write("docker-compose.prod.yml", "services:\n  app:\n    read_only: true\n");
    check(&host, "docker-compose.prod.yml")
        .expect("app", "privileged=unknown read-only-root=unknown");
    host.write("docker-compose.yml", "services:\n  app:\n    image: a\n    privileged: true\n");
    agreed(&host, "docker-compose.prod.yml", "-f docker-compose.yml -f docker-compose.prod.yml")
        .expect("app", "privileged=fail read-only-root=pass");
    check(&host, "docker-compose.yml").expect("app", "read-only-root=fail");
    host.write(".env", "COMPOSE_FILE=docker-compose.yml:docker-compose.prod.yml");
    agreed(&host, "docker-compose.yml", "").expect("app", "read-only-root=pass");
}

#[test]
fn a_built_service_has_the_user_of_its_stage() {
    let host = Host::new();
    host.write("app/Dockerfile", "FROM a AS dev\nUSER root\nFROM a\nARG ID=0\nUSER $ID\n");
    host.write("compose.yaml", "services:\n  dev: {build: {context: app, target: dev}}\n  last: {build: {context: app, args: [ID=1001]}}\n  gone: {build: gone}\n");
    check(&host, "compose.yaml")
        .expect("dev", "non-root=fail")
        .expect("last", "non-root=pass")
        .expect("gone", "non-root=unknown");
}

#[test]
fn what_compose_refuses_is_an_error_with_its_line() {
    for (body, cause) in [
        ("extends: app", "goes in a circle"),
        ("extends: {file: gone.yaml, service: a}", "`gone.yaml` does not exist"),
        ("image: again", "`image` is given twice"),
        ("user: ${OPEN", "is not closed"),
        ("mem_limit: lots", "is not a size"),
        ("privileged: maybe", "neither `true` nor `false`"),
        ("cap_drop: ALL", "must be a list"),
        ("cpus: 1\n    deploy: {resources: {limits: {cpus: '2'}}}", "differ"),
    ] {
        let host = Host::new();
        host.write("compose.yaml", format!("services:\n  app:\n    image: a\n    {body}\n"));
        let ran = run(&host, "check compose.yaml");
        ran.refused("compose.yaml:4: ");
        ran.refused(cause);
        assert_ne!(docker_compose(&host, "config").code, 0, "{body}");
    }
}
