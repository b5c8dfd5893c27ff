//! `bulkhead harden`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::Value;

use crate::support::{Host, STRANGER};
use crate::{SAMPLES, check, docker_compose, run, with_samples};

const BASICS: &str = "non-root=pass cap-drop=pass no-new-privileges=pass read-only-root=pass docker-socket=pass privileged=pass host-namespaces=pass";

/// Hardens, and checks that what is reported as fixed passes and that a second run is idle.
#[track_caller]
fn harden(host: &Host, words: &str) -> Value {
    let report: Value =
        serde_json::from_str(run(host, &format!("harden --write --json {words}")).clean()).unwrap();
    let findings = check(host, words);
    for fixed in report["fixed"].as_array().unwrap() {
        assert!(findings.0.contains(fixed) && fixed["status"] == "pass", "{fixed}");
    }
    assert_eq!(run(host, &format!("harden {words}")).ok(), "");
    report
}

fn hardened(name: &str, text: &str) -> (Host, String) {
    let host = Host::new();
    host.write(name, text);
    harden(&host, name);
    let text = host.read(name);
    (host, text)
}

#[test]
fn every_format_that_is_a_source_passes_afterwards() {
    let host = with_samples();
    let report = harden(&host, ". run.txt");
    for name in ["compose.yaml", "config.json", "dev/.devcontainer/devcontainer.json", "run.txt"] {
        check(&host, name).expect("", BASICS).expect("", "seccomp=pass limits=pass");
        assert!(host.read(name).contains("/var/tmp"), "{name} has no tmpfs");
    }
    check(&host, "manifests.yaml").expect("", BASICS).expect("", "seccomp=warn limits=unknown");
    assert!(host.read("manifests.yaml").contains("3072Mi"), "a limit is below its request");
    check(&host, "layered").expect("", "seccomp=pass no-new-privileges=pass limits=pass");
    docker_compose(&host, "config").ok();
    docker_compose(&host, "--project-directory layered config").ok();

    let left =
        |rule: &str| report["findings"].as_array().unwrap().iter().any(|own| own["rule"] == rule);
    assert!(
        left("egress") && left("secrets") && left("host-paths") && !left("cap-drop"),
        "{report:#}"
    );
    assert_eq!(
        hardened("Dockerfile", "FROM a\r\nUSER root\r\n").1,
        "FROM a\r\nUSER root\r\nUSER 1000:1000\r\n"
    );
}

#[test]
fn comments_order_and_encoding_survive() {
    for name in SAMPLES {
        let (plain, windows) = (with_samples(), with_samples());
        let before = plain.read(name);
        windows.write(name, format!("\u{feff}{}", before.replace('\n', "\r\n")));
        harden(&plain, name);
        harden(&windows, name);
        let after = plain.read(name);
        assert_eq!(
            windows.read(name),
            format!("\u{feff}{}", after.replace('\n', "\r\n")),
            "{name}"
        );

        let mut rest = after.as_str();
        let comments = before
            .lines()
            .filter_map(|line| line.find("# ").or(line.find("// ")).map(|at| &line[at..]));
        for comment in comments {
            rest = rest
                .split_once(comment)
                .unwrap_or_else(|| panic!("{comment:?} is lost from {after}"))
                .1;
        }
    }
}

#[test]
fn only_what_is_needed_is_touched() {
    let before = "services:\n    app:\n        user: root   # why\n        image: 'a'\n\n        cap_drop:\n        - NET_RAW\n\n# end";
    let after = "services:\n    app:\n        user: \"1000:1000\"   # why\n        image: 'a'\n\n        cap_drop:\n        - NET_RAW\n        - ALL\n        security_opt:\n";
    let text = hardened("compose.yaml", before).1;
    assert!(
        text.starts_with(after) && text.ends_with("        pids_limit: 512\n\n# end"),
        "{text}"
    );
}

#[test]
fn the_diff_writes_nothing_and_is_what_write_does() {
    let (patched, written) = (with_samples(), with_samples());
    let diff = run(&patched, "harden .");
    assert!(
        diff.stderr.contains("`--write` applies") && !diff.stdout.contains("made-up"),
        "{diff:?}"
    );
    let compare = format!("diff -r . {}", written.project.display());
    patched.outside(&compare).clean();
    harden(&written, ".");
    patched.outside(&compare).stdout.find("read_only").expect("nothing was written");
    patched.write("../fixes.diff", diff.stdout);
    patched.outside(&format!("patch -sp0 < ../fixes.diff && {compare}")).clean();
}

#[test]
fn shared_settings_stay_valid_for_compose() {
    for services in [
        "a: &a\n    image: a\n    security_opt: [label=disable]\n  b: &b\n    <<: *a\n  c:\n    <<: *b\n    user: root\n  d: *a",
        "a:\n    extends: b\n  b:\n    image: b\n    command: |\n      no line break after this",
        "a:\n    image: a\n    volumes: &v [/run/docker.sock:/s, ./x:/x]\n  b:\n    image: b\n    volumes: *v\n    tmpfs:\n",
        "a:\n    image: a\n    mem_reservation: 3g\n    deploy: {resources: {limits: {cpus: '2'}}}\n",
    ] {
        let (host, text) = hardened("compose.yaml", &format!("services:\n  {services}"));
        eprintln!("{text}");
        check(&host, "compose.yaml").expect("", BASICS).expect("", "seccomp=pass limits=pass");
        docker_compose(&host, "config").ok();
    }
    // Limits on the base would clash with those of the service that extends it.
    let (host, _) = hardened(
        "compose.yaml",
        "services:\n  a: {image: a}\n  b: {extends: a, deploy: {resources: {limits: {memory: 1g}}}}\n",
    );
    check(&host, "compose.yaml").expect("", BASICS).expect("service b", "limits=pass");
    docker_compose(&host, "config").ok();
}

#[test]
fn waivers_and_the_owners_choices_are_respected() {
    let shared = "x-v: &v [/run/docker.sock:/s]\nservices:\n  a: {image: a, volumes: *v, user: app, security_opt: [seccomp=own.json]}\n  b: {image: b, volumes: *v, labels: {bulkhead.waive.docker-socket: builds}}\n";
    let (host, text) = hardened("compose.yaml", shared);
    assert!(text.contains("user: app") && text.matches("bulkhead-seccomp").count() == 1, "{text}");
    check(&host, "compose.yaml").expect("service b", "docker-socket=fail non-root=pass");

    host.write("line.sh", "docker run a");
    run(&host, "harden --write line.sh --user 2000 --memory 1g --cpus 0.5 --pids 7").ok();
    assert!(
        host.read("line.sh").starts_with("docker run --user=2000:2000 ")
            && host.read("line.sh").ends_with(" --memory=1024m --cpus=0.5 --pids-limit=7 a")
    );
    run(&host, "harden line.sh --user 0").refused("not root's");
}

#[test]
fn a_file_is_replaced_in_one_step_with_its_mode_owner_and_link() {
    let host = Host::new();
    let real = host.write("real/compose.yaml", "services: {a: {image: a}}");
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::chown(&real, rustix::process::geteuid().is_root().then_some(STRANGER), None)
        .unwrap();
    host.link("compose.yaml", "real/compose.yaml");
    let old = fs::metadata(&real).unwrap();
    harden(&host, "compose.yaml");
    let new = fs::metadata(&real).unwrap();
    assert!(host.path("compose.yaml").is_symlink() && new.ino() != old.ino());
    assert_eq!((new.mode(), new.uid()), (old.mode(), old.uid()));
    assert_eq!(host.outside("ls -A real").clean(), "compose.yaml");
}

#[test]
fn nothing_is_written_outside_the_paths_over_a_file_or_after_an_error() {
    let (host, plain) = (Host::new(), "services: {a: {image: a}}");
    host.write("../home/other.yaml", plain);
    host.write("compose.yaml", "include: [../home/other.yaml]\nservices: {b: {image: b}}");
    host.link("docker-compose.linked.yml", "../home/other.yaml");
    host.write("bulkhead-seccomp.json", r#"{"defaultAction": "SCMP_ACT_LOG"}"#);
    harden(&host, ".");
    check(&host, ".").expect("service b", "read-only-root=pass seccomp=fail");
    assert_eq!(host.read("../home/other.yaml"), plain);
    assert!(host.read("bulkhead-seccomp.json").contains("SCMP_ACT_LOG"));

    host.write("sub/compose.yaml", plain);
    host.write("sub/Dockerfile", "RUN nothing");
    run(&host, "harden --write sub").refused("nothing was changed");
    assert_eq!(host.read("sub/compose.yaml"), plain);
    assert!(host.outside("bulkhead harden - < sub/compose.yaml").ok().contains("read_only"));
    host.outside("bulkhead harden --write - < sub/compose.yaml").refused("save the input first");
}
