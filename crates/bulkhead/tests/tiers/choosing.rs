//! No tier falls back to a weaker one, and each lack is named with its fix.

use serde_json::Value;

use crate::support::{Host, Ran};

#[test]
fn a_policy_can_demand_a_minimum_tier() {
    let host = Host::new();
    host.write("../least.toml", "min_tier = 'gvisor'\nworkspace.path = 'project'");
    let run = |flags: &str| host.run(&format!("--policy ../least.toml {flags}"), "echo ran");
    run("").refused("min_tier is gvisor, and native is weaker; use --tier gvisor");
    run("--tier process").refused("process is weaker");
    run(&host.prepare("microvm")).refused("not a security boundary");
    assert_eq!(run("--tier gvisor").clean(), "ran");
}

#[test]
fn what_a_tier_lacks_is_refused_by_name() {
    let host = Host::new();
    host.write("../strict.toml", "require = ['landlock']\nworkspace.path = 'project'");
    for (flags, words) in [
        ("--accel kvm", "add --tier microvm"),
        ("--monitor firecracker", "add --tier microvm"),
        ("--tier microvm --accel tgc", "`tcg`"),
        ("--tier microvm --accel tcg", "run `bulkhead setup microvm`"),
        ("--tier microvm --accel tcg --monitor firecracker", "Firecracker cannot emulate"),
        ("--tier gvisor --policy ../strict.toml", "gVisor has none"),
    ] {
        host.run(flags, "touch ran").refused(words);
    }
    assert!(!host.path("ran").exists());
}

#[test]
fn a_monitor_that_the_sandbox_could_have_planted_is_refused() {
    let host = Host::new();
    host.write("bin/runsc", "#!/bin/sh\necho it is broken >&2; exit 1");
    // Here only the folder of gVisor's kernel is in the workspace.
    host.outside("mkdir ../own; cp -p bin/runsc ../own; ln -s $PWD/bin ../own/gvisor-bin").clean();
    for folder in ["bin", "../own"] {
        let start = format!("PATH=$PWD/{folder}:$PATH $RUN --tier gvisor");
        let run = |flags| host.outside(&format!("{start} {flags} -- true"));
        run("").refused("in a folder that the sandbox can change");
        run("--workspace-mode ro").refused("its last words: it is broken");
    }
}

#[test]
fn setup_keeps_the_kernel_that_it_has_when_given_a_bad_one() {
    let host = Host::new();
    host.prepare("microvm");
    let before = host.read("../state/microvm/kernel/about");
    host.write("empty/file", "");
    host.write("bad/boot/vmlinuz-1", "not a kernel");
    host.folder("bad/lib/modules/1");
    for (source, words) in [
        ("absent", "No such file"),
        ("empty", "holds no kernel"),
        ("empty/file", "dpkg-deb failed"),
        ("bad", "not a kernel for x86-64"),
    ] {
        Ran::of(&mut host.bulkhead(&format!("setup microvm --kernel {source}"))).refused(words);
    }
    assert_eq!(host.read("../state/microvm/kernel/about"), before);
    assert_eq!(host.outside("ls -A ../state/microvm").ok(), "kernel");

    std::fs::remove_file(host.path("../state/microvm/kernel/about")).unwrap();
    host.write("../state/microvm/kernel/about", "2\nlater\n");
    host.run("--tier microvm --accel tcg", "true").refused("another version of Bulkhead");
}

#[test]
fn doctor_names_each_tier_and_how_to_get_it() {
    let host = Host::new();
    let found: Value =
        serde_json::from_str(host.outside("bulkhead doctor --json").clean()).unwrap();
    let tier = |name: &str| {
        found["tiers"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()
    };
    assert!(tier("native")["state"] == "enforced" && tier("gvisor")["state"] == "enforced");
    assert_eq!(tier("microvm")["state"], "unavailable");
    assert!(tier("microvm")["fix"].as_str().unwrap().contains("bulkhead setup microvm"));
    host.prepare("microvm");
    let shown = host.outside("bulkhead doctor");
    let line = shown.clean().lines().find(|line| line.starts_with("microvm")).unwrap();
    assert!(line.contains("present") || line.contains("partial"), "{line}");
}
