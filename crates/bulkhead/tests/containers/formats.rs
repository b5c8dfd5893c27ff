//! The formats besides Compose and Kubernetes.

use crate::support::Host;
use crate::{check, check_text, run, with_samples};

#[test]
fn an_oci_bundle_has_no_defaults() {
    let host = with_samples();
    check(&host, "config.json").expect("bundle", "non-root=fail cap-drop=fail seccomp=fail docker-socket=fail host-namespaces=fail egress=pass");
    host.outside("mkdir stock && cd stock && runc spec").clean();
    check(&host, "stock").expect("bundle", "non-root=fail cap-drop=pass no-new-privileges=pass read-only-root=pass host-namespaces=pass limits=fail");
    // Go's decoder takes keys in any case.
    check_text("config.json", r#"{"ociversion": "1", "PROCESS": {"User": {"UID": 1000}}}"#)
        .expect("bundle", "non-root=pass cap-drop=unknown egress=fail");
}

#[test]
fn inspect_output_shows_what_the_engine_applied() {
    check(&with_samples(), "inspect.json").expect(
        "container agent",
        "non-root=fail cap-drop=pass no-new-privileges=pass read-only-root=pass seccomp=pass egress=pass \
         docker-socket=fail limits=fail nested-sandbox=pass host-paths=fail apparmor=pass",
    );
    check_text(
        "image.json",
        r#"[{"RepoTags": ["a:1"], "RootFS": {}, "Config": {"User": "1000"}}]"#,
    )
    .expect("image a:1", "non-root=pass privileged=unknown");
}

#[test]
fn a_dev_container_has_its_dockerfile_flags_features_and_compose_files() {
    let host = with_samples();
    check(&host, "dev").expect("dev container", "non-root=fail cap-drop=fail docker-socket=fail host-namespaces=fail host-paths=fail secrets=pass privileged=pass");
    let name = ".devcontainer.json";
    check_text(
        name,
        r#"{"image": "a", "features": {"ghcr.io/devcontainers/features/docker-in-docker:2": {}}}"#,
    )
    .expect("", "privileged=fail");
    check_text(name, r#"{"image": "a", "features": {"example/x": {}}, "remoteUser": "1000"}"#)
        .expect("", "privileged=unknown non-root=pass");
    host.write(
        name,
        r#"{"dockerComposeFile": "compose.yaml", "service": "worker", "privileged": true}"#,
    );
    check(&host, name).expect("worker", "privileged=fail");
}

#[test]
fn a_dockerfile_settles_only_its_user_and_its_secrets() {
    check(&with_samples(), "dev/.devcontainer/Dockerfile")
        .expect("image", "non-root=pass secrets=pass cap-drop=unknown");
    for (text, expected) in [
        ("FROM a", "non-root=unknown"),
        ("FROM scratch", "non-root=fail"),
        ("from a\nuser 1000\nuser root", "non-root=fail"),
        ("FROM a AS build\nUSER 1000\nFROM b", "non-root=unknown"),
        ("FROM a AS Base\nUSER 1000\nFROM base", "non-root=pass"),
        ("FROM a\nRUN adduser -S -G app app\nUSER app:app", "non-root=warn"),
        ("FROM a\nRUN useradd -m app\nUSER app", "non-root=pass"),
        ("FROM a\nRUN useradd -m app && usermod -ou 0 app\nUSER app", "non-root=fail"),
        ("FROM a\nRUN <<END\nUSER 1000\nEND", "non-root=unknown"),
        ("FROM a\nENV A=1 \\\n  API_KEY=\"made up\"", "secrets=fail"),
        ("FROM a\nARG API_KEY\nENV API_KEY=$API_KEY", "secrets=pass"),
    ] {
        eprintln!("{text}");
        check_text("Dockerfile", text).expect("image", expected);
    }
}

#[test]
fn a_run_line_is_read_as_a_shell_and_docker_would() {
    let findings = check(&with_samples(), "run.txt");
    assert_eq!(
        findings.expect("docker run agent", "read-only-root=fail").worst("", "docker-socket")["line"],
        5
    );
    for (text, expected) in [
        ("docker run -itu0 a", "non-root=fail"),
        ("docker run -u 0 --user='1000' a", "non-root=pass"),
        ("docker run a --privileged", "privileged=pass"),
        ("docker run --privileged=false a", "privileged=pass"),
        (
            "docker -H unix:///x container run -e A=--read-only --privileged a",
            "privileged=fail read-only-root=fail",
        ),
        ("id=$(podman run -d --net=host a)", "egress=fail host-namespaces=fail"),
        ("ssh there \"docker run --pid host a\"", "host-namespaces=fail"),
        ("docker run $FLAGS --read-only a", "privileged=unknown read-only-root=unknown"),
        ("docker run --read-only \"$IMAGE\" sh", "privileged=pass read-only-root=pass"),
        ("docker run --novel x --read-only a", "read-only-root=unknown"),
        ("docker run -m 1g --cpus .5 --pids-limit 9 --network none a", "limits=pass egress=pass"),
        ("docker run --network inside a", "egress=unknown"),
        ("docker network create --internal inside && docker run --network inside a", "egress=pass"),
        ("docker run --mount type=bind,src=$HOME/.kube,dst=/k,ro a", "host-paths=fail"),
    ] {
        eprintln!("{text}");
        check_text("start.sh", text).expect("run", expected);
    }
}

#[test]
fn a_policy_is_judged_by_its_plan() {
    let sound =
        check_text("bulkhead.toml", "[network]\nallow = ['@pypi']\n[env]\npass = ['API_KEY']");
    assert_eq!(
        sound.expect("policy", "egress=pass seccomp=pass limits=pass secrets=pass").failed(),
        [""; 0]
    );
    let loose = "profile = 'dev'\n[process]\ntracing = true\n[files]\nmounts = ['/run/docker.sock']\n[env.set]\nAPI_KEY = 'made-up'\n[network]\nallow = ['0.0.0.0/0']";
    let loose = check_text("bulkhead.toml", loose);
    assert_eq!(loose.failed(), ["seccomp", "docker-socket", "egress", "limits", "secrets"]);
    assert_eq!(loose.worst("policy", "seccomp")["line"], 3);

    let host = Host::new();
    host.write("bulkhead.toml", "[env.set]\nAPI_KEY = made-up");
    let ran = run(&host, "check .");
    ran.refused("bulkhead.toml:2: invalid TOML");
    assert!(!ran.stderr.contains("made-up"), "{ran:?}");
}
