//! Limits on memory, CPU, processes, disks and scratch space.

use crate::support::{Host, Ran, each_caller, tier};

fn allocate(mebibytes: u32) -> String {
    format!("dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 status=none")
}

#[test]
fn memory_is_384_mib_unless_raised() {
    let host = Host::new();
    let (ran, report) = host.report("", &allocate(450));
    assert_eq!((ran.code, &report["exit"]["reason"]), (137, &"out_of_memory".into()));
    ran.fails("the memory limit of 384 MiB killed the command; raise it with --memory");
    host.run("--memory 600M", &allocate(450)).clean();
}

#[test]
fn a_process_that_memory_killed_is_named_though_the_command_goes_on() {
    let (ran, report) = Host::new().report("--memory 32M", &format!("{}; echo on", allocate(64)));
    assert_eq!((ran.ok(), &report["exit"]["reason"]), ("on", &"exited".into()));
    assert!(ran.stderr.contains("killed a process"));
}

#[test]
fn a_plain_kill_is_not_blamed_on_memory() {
    let (ran, report) = Host::new().report("", "kill -KILL $$");
    assert_eq!((ran.code, &*ran.stderr, &report["exit"]["reason"]), (137, "", &"signal".into()));
}

#[test]
fn processes_are_limited() {
    let host = Host::new();
    let script = "for n in $(seq 20); do sleep 300 & done";
    host.run("--pids 10", script).fails("the limit of 10 processes and threads was reached");
    host.run("--pids 30", script).clean();
}

#[test]
fn the_cpu_quota_holds_and_is_named_when_it_slows_the_command() {
    let host = Host::new();
    let tier = tier::flags(&tier::CHOSEN);
    let spin = &format!("run {tier} --report ../report.json --timeout 4s -- sh -c");
    let ran = Ran::of(host.bulkhead(spin).arg("while :; do :; done"));
    ran.fails("the limit of 0.15 CPU slowed the command");
    let report: serde_json::Value = serde_json::from_str(&host.read("../report.json")).unwrap();
    let usage = |name: &str| report["usage"][name].as_u64().unwrap();
    // A guest's boot is in the usage, and outside the quota.
    let start = host.report("", "true").1["usage"]["cpu_ms"].as_u64().unwrap();
    assert!(usage("cpu_ms") < start + usage("wall_ms") / 4, "{report}");

    let (ran, report) = host.report("--timeout 1500ms", "while :; do :; done");
    assert!(!ran.stderr.contains("CPU") && report["usage"]["throttled_ms"] == 0);
}

#[test]
fn a_short_command_does_not_wait_for_the_quota() {
    let host = Host::new();
    // Four times a steady period's share.
    let spin = "import time\nwhile time.process_time() < 0.06: pass";
    host.python("--cpus 0.15 --report ../report.json", spin).clean();
    assert!(host.read("../report.json").contains(r#""throttled_ms": 0"#));
}

#[test]
fn disk_bandwidth_is_limited() {
    let host = Host::new();
    let write = "dd if=/dev/zero of=file bs=64K count=64 oflag=direct status=none";
    assert_eq!(host.run("--io-write 256K --timeout 2s", write).code, 124);
    host.run("--io-write 1G", write).clean();
}

#[test]
fn scratch_space_is_limited_and_fills_before_memory_does() {
    each_caller(|host| {
        let fill = "head -c 3M /dev/zero >/tmp/a && head -c 3M /dev/zero >~/b";
        host.run("--tmpfs-size 4M", fill).fails("No space left");
        host.run("--tmpfs-size 8M", fill).clean();
    });
    Host::new().run("--memory 48M", "head -c 100M /dev/zero >/tmp/a").fails("No space left");
}

#[test]
fn limits_are_hidden_unless_revealed_and_never_writable() {
    let host = Host::new();
    let read = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";
    host.run("--memory 64M", read).fails("No such file");
    assert_eq!(host.run("--memory 64M --profile dev", read).clean(), (64 << 20).to_string());
    let writable =
        "find /sys/fs/cgroup -type f -writable; (echo /; cut -d: -f3 /proc/self/cgroup) | sort -u";
    assert_eq!(host.run("--profile dev", writable).clean(), "/");
}

#[test]
fn without_a_cgroup_a_default_warns_and_a_chosen_limit_refuses() {
    let host = Host::new();
    // An empty folder in place of the cgroups, in a mount namespace of the test's own.
    let bare = |flags: &str| {
        host.outside(&format!(
            "unshare -Urm sh -c \"mount -t tmpfs none /sys/fs/cgroup; \
             exec unshare -U --map-user=7 --map-group=7 $RUN --report report {flags} -- echo ran\""
        ))
    };
    let ran = bare("");
    assert!(ran.warned && ran.clean() == "ran");
    assert!(host.read("report").contains(r#""cgroups": "unavailable""#));
    bare("--memory 1G").refused("no writable cgroup for memory");
    assert!(!host.run("--memory 1G", "true").warned);
}
