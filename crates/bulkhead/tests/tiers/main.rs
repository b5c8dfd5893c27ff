//! What is particular to the tiers with a kernel of their own. What they share with the native
//! one is in the other suites, which `scripts/conformance.py` runs on each.

mod choosing;
mod ending;
mod memory;
#[path = "../support/mod.rs"]
mod support;

use support::{Host, each_caller};

/// Runs `test` with the flags of each tier, for each caller.
fn each_guest(test: impl Fn(&Host, &str)) {
    for variant in ["gvisor", "microvm"] {
        each_caller(|host| test(host, &host.prepare(variant)));
    }
}

#[test]
fn the_kernel_is_not_the_hosts_and_the_report_says_what_the_wall_is_worth() {
    each_guest(|host, tier| {
        let script = "cat /proc/version; id -u; ls /dev/.monitor /guest /bulkhead-bridge 2>&1 | grep -c 'No such'";
        let (ran, report) = host.report(tier, script);
        let (kernel, rest) = ran.clean().split_once('\n').unwrap();
        assert_eq!(rest, "1000\n3");
        assert_eq!(
            host.run("", "cat /proc/version").clean(),
            host.outside("cat /proc/version").ok()
        );
        assert_ne!(kernel, host.outside("cat /proc/version").ok());
        assert!(tier.contains(report["tier"].as_str().unwrap()));
        let warns = report["caveats"].to_string().contains("not a security boundary");
        assert_eq!(warns, tier.contains("tcg"), "{report}");
    });
}

#[test]
fn a_change_on_the_host_shows_at_once_and_the_reverse() {
    for variant in ["gvisor", "microvm", "microvm-warm"] {
        let host = Host::new();
        host.write("file", "first\n");
        let script =
            "cat file; read go; sleep 0.1; cat file new; echo mine >made; echo written; read go";
        let mut running = host.start(&host.prepare(variant), script);
        assert_eq!(running.line(), "first");
        host.write("file", "a longer second\n");
        host.write("new", "third\n");
        running.send("");
        assert_eq!([(); 3].map(|()| running.line()), ["a longer second", "third", "written"]);
        assert_eq!(host.read("made"), "mine\n");
    }
}

/// Each call holds a pipe's lock while the guest fetches a page, and the agent uses that pipe too.
#[test]
fn a_command_can_write_and_read_through_pages_that_the_guest_has_yet_to_fetch() {
    let program = "import mmap, os\n\
                   pages = lambda name: mmap.mmap(os.open(name, os.O_RDWR), 0)\n\
                   os.write(1, pages('mapped'))\n\
                   os.sendfile(1, os.open('sent', os.O_RDONLY), 0, 5)\n\
                   os.readv(0, [pages('filled')])";
    let host = Host::new();
    for (name, contents) in [("mapped", "one\n"), ("sent", "two\n"), ("filled", "....")] {
        host.write(name, contents);
    }
    host.write("program.py", program);
    let tier = host.prepare("microvm-warm");
    let script =
        format!("echo new | $RUN {tier} --timeout 120s -- /usr/bin/python3 -IS program.py");
    assert_eq!(host.outside(&script).clean(), "one\ntwo");
    assert_eq!(host.read("filled"), "new\n");
}

#[test]
fn gvisor_limits_processes() {
    for variant in ["gvisor", "gvisor-2024"] {
        let host = Host::new();
        let (tier, script) = (host.prepare(variant), "for n in $(seq 20); do sleep 300 & done");
        host.run(&format!("{tier} --pids 10"), script).fails("Cannot fork");
        host.run(&format!("{tier} --pids 30"), script).clean();
    }
}

#[test]
fn a_password_prompt_can_turn_the_echo_off_under_gvisor() {
    let program = "import os; from termios import *; _, end = os.openpty(); modes = tcgetattr(end)\n\
                   print(modes[3] & ECHO); modes[3] &= ~ECHO; tcsetattr(end, TCSAFLUSH, modes)\n\
                   print(tcgetattr(end)[3] & ECHO)";
    for variant in ["gvisor", "gvisor-2024"] {
        let host = Host::new();
        assert_eq!(host.python(&host.prepare(variant), program).clean(), "8\n0", "{variant}");
    }
}

/// As `runsc` does since June 2025: it probes with no program, and then installs one.
const LISTENING_MONITOR: &str = r#"#!/usr/bin/python3 -IS
import ctypes, errno, os, struct, sys
libc, allow = ctypes.CDLL(None, use_errno=True), ctypes.c_uint64(0x7fff0000_00000006)
def listen(program):
    call = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    return "ok" if libc.syscall(call, 1, 8, program) >= 0 else errno.errorcode[ctypes.get_errno()]
sys.exit(listen(None) + " " + listen(struct.pack("HP", 1, ctypes.addressof(allow))))
"#;

#[test]
fn a_monitor_gets_a_seccomp_listener_or_is_told_that_there_are_none() {
    each_caller(|host| {
        host.write("../own/runsc", LISTENING_MONITOR);
        for (flags, words) in [
            ("", if host.uid() == 0 { "EINVAL EINVAL" } else { "EFAULT ok" }),
            ("--workspace-mode review", "EINVAL EINVAL"),
            ("--volume cache:/cache --disk 64M", "EINVAL EINVAL"),
        ] {
            let run = format!("PATH=$PWD/../own:$PATH $RUN --tier gvisor {flags} -- true");
            host.outside(&run).refused(&format!("its last words: {words}"));
        }
    });
}

/// The first request is that of gVisor's file proxy since August 2026.
const OPENING_MONITOR: &str = r#"#!/usr/bin/python3 -IS
import ctypes, errno, os, struct, sys
libc, as_path = ctypes.CDLL(None, use_errno=True), os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC
def openat2(path, flags=as_path, mode=0):
    fd = libc.syscall(437, -100, path.encode(), struct.pack("QQQ", flags, mode, 4), ctypes.c_size_t(24))
    if fd < 0:
        return errno.errorcode[ctypes.get_errno()]
    return "ok" if os.path.samestat(os.fstat(fd), os.stat(path)) else "another"
os.makedirs("/run/cell/a/b")
os.symlink("a", "/run/cell/link")
os.chroot("/run/cell")
sys.exit(" ".join([openat2("/a/b"), openat2("/link/b"), openat2("/.."), openat2("/tool", os.O_CREAT, 0o4755)]))
"#;

#[test]
fn roots_monitor_can_open_a_folder_with_openat2_and_still_makes_no_set_id_file() {
    each_caller(|host| {
        host.write("../own/runsc", OPENING_MONITOR);
        let words = if host.uid() == 0 { "ok ENOTDIR ENOSYS ENOSYS" } else { "ok ELOOP ok ok" };
        let ran = host.outside("PATH=$PWD/../own:$PATH $RUN --tier gvisor -- true");
        ran.refused(&format!("its last words: {words}"));
    });
}

#[test]
fn the_monitor_is_in_the_jail() {
    each_guest(|host, tier| {
        let mut running = host.start(tier, "echo ready; read line");
        running.line();
        let monitor = ending::find(&running, &["qemu-system", "runsc"]);
        let bridge = ending::find(&running, &["bridge"]).to_string();
        let says = |pid: &str, line: &str| {
            std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains(line)
        };
        let (monitor, powerless) = (monitor.to_string(), "CapPrm:\t0000000000000000");
        for pid in [&bridge, &monitor] {
            assert!(says(pid, "NoNewPrivs:\t1") && says(pid, "Seccomp:\t2"));
        }
        let namespace =
            |pid: &str, kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        for kind in ["user", "pid", "mnt", "net"] {
            assert_ne!(namespace(&monitor, kind), namespace("self", kind));
        }
        // runsc's capabilities are over a user namespace of its own, beneath the jail's.
        let nested = namespace(&monitor, "user") != namespace(&bridge, "user");
        assert_eq!(nested, tier.contains("gvisor"));
        assert!(says(&bridge, powerless) && (nested || says(&monitor, powerless)));
        let sees = |path: &std::path::Path| {
            std::fs::exists(format!("/proc/{monitor}/root/guest{}", path.display())).unwrap()
        };
        assert!(sees(&host.project) && !sees(&host.root.join("home")));
    });
}

#[test]
fn machines_from_one_warm_snapshot_share_no_randomness_and_have_the_time() {
    let host = Host::new();
    let tier = host.prepare("microvm-warm");
    let script =
        "head -c 16 /dev/urandom | od -An -tx8; date +%s; grep -c virtiofs /proc/mounts || true";
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let randoms = [(); 2].map(|()| {
        let (before, ran) = (now(), host.run(&tier, script));
        let lines: Vec<_> = ran.clean().lines().map(String::from).collect();
        assert!((before - 1..=now()).contains(&lines[1].parse().unwrap()), "{lines:?}");
        assert_eq!(lines[2], "0", "it booted");
        lines[0].clone()
    });
    assert_ne!(randoms[0], randoms[1]);
    // A machine of another size has no snapshot, and boots.
    host.run(&format!("{tier} --memory 200M"), "grep -q virtiofs /proc/mounts").clean();
}

#[test]
fn a_machine_boots_with_the_smallest_memory_limit() {
    let host = Host::new();
    let flags = format!("{} --memory 4M", host.prepare("microvm"));
    assert_eq!(host.run(&flags, "echo booted").clean(), "booted");
}
