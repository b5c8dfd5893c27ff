//! `bulkhead check --host`.

use crate::support::{Host, Ran};
use crate::{Findings, check};

/// The findings on a stand-in for `program`, which prints `version`.
fn of_stand_in(host: &Host, program: &str, version: &str) -> Findings {
    let path = host.write(&format!("tools/{program}"), format!("#!/bin/sh\necho '{version}'\n"));
    let mut findings = Findings::of(&Ran::of(
        host.bulkhead("check --host --json").env("PATH", host.path("tools")),
    ));
    findings.0.retain(|own| own["file"] == path.to_str().unwrap());
    findings
}

fn status_of<'a>(findings: &'a Findings, advisory: &str) -> Option<&'a str> {
    findings.0.iter().find(|own| own["message"].as_str().unwrap().contains(advisory))?["status"]
        .as_str()
}

#[test]
fn debians_patched_runc_is_not_blamed_for_what_it_backported() {
    let host = Host::new();
    let mut packaged = check(&host, "--host");
    packaged.0.retain(|own| own["file"] == "/usr/sbin/runc");
    assert!(!packaged.0.is_empty(), "Debian's runc is not installed");
    // Debian 12 has 1.1.5. A later release has the fix from upstream, and nothing to say.
    let is_old = packaged.0[0]["subject"].as_str().unwrap().starts_with("runc 1.1.5+");
    assert_eq!(status_of(&packaged, "CVE-2024-21626"), is_old.then_some("pass"));
    assert_eq!(
        status_of(&of_stand_in(&host, "runc", "runc version 1.1.5"), "CVE-2024-21626"),
        Some("fail")
    );
}

#[test]
fn each_runtime_is_compared_with_its_advisories() {
    let host = Host::new();
    for (program, open, fixed, advisory) in [
        ("runc", "runc version 1.1.11", "runc version 1.1.12", "CVE-2024-21626"),
        ("podman", "podman version 4.4.1", "podman version 4.4.2", "CVE-2023-0778"),
        ("crun", "crun version 1.27", "crun version 1.28", "CVE-2026-47766"),
        (
            "containerd",
            "containerd containerd.io v2.1.0 0a1b",
            "containerd containerd.io v2.1.1 0a1b",
            "CVE-2025-47290",
        ),
    ] {
        assert_eq!(status_of(&of_stand_in(&host, program, open), advisory), Some("fail"));
        assert_eq!(status_of(&of_stand_in(&host, program, fixed), advisory), None);
    }
    assert_eq!(
        status_of(&of_stand_in(&host, "runc", "runc version 9.0.0"), "no escape was known on 20"),
        Some("pass")
    );
    of_stand_in(&host, "runc", "no idea").expect("", "runtime-version=unknown");
}

#[test]
fn an_rpm_changelog_counts_and_a_missing_one_is_unknown() {
    let host = Host::new();
    for (changelog, status) in
        [("- fix CVE-2024-21626", "pass"), ("- rebuild", "fail"), ("", "unknown")]
    {
        host.write("tools/rpm", format!("#!/bin/sh\ncase $2 in --changelog) echo '{changelog}';; *) echo 1.1.4-2.el9;; esac\n"));
        assert_eq!(
            status_of(&of_stand_in(&host, "runc", "runc version 1.1.4"), "CVE-2024-21626"),
            Some(status)
        );
    }
}

#[test]
fn doctor_names_an_exposed_runtime_and_stays_ready() {
    let host = Host::new();
    let doctor = |version: &str, flags: &str| {
        of_stand_in(&host, "podman", version);
        Ran::of(host.bulkhead(&format!("doctor {flags}")).env("PATH", host.path("tools")))
            .ok()
            .to_owned()
    };
    assert!(doctor("podman version 4.4.1", "").contains("exposed  podman 4.4.1: CVE-2023-0778, "));
    assert!(doctor("podman version 4.4.1", "--json").contains("CVE-2023-0778"));
    assert!(doctor("podman version 9.0.0", "").contains("current  podman 9.0.0: no escape"));
}
