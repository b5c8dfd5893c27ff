//! Whichever part is killed, nothing is left behind.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Host, Running, SYSTEM_PATH, cgroups_of, descendants, eventually};

/// The first process beneath a run whose command line has one of these words.
pub fn find(running: &Running, words: &[&str]) -> u32 {
    let is_it = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.iter().any(|word| line.split('\0').next().unwrap().contains(word))
    };
    descendants(running.child.id())
        .into_iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no {words:?}"))
}

fn assert_nothing_is_left(host: &Host, supervisor: u32, processes: &[u32]) {
    let lives =
        |pid| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z "));
    eventually("no process is left", || !processes.iter().any(lives));
    eventually("the next run has removed the cgroups", || {
        host.run("", "true").clean();
        cgroups_of(&[supervisor]).is_empty()
    });
    assert!(
        !fs::read_to_string("/proc/self/mountinfo").unwrap().contains(host.root.to_str().unwrap())
    );
    let files =
        "find . ../home ../state -mindepth 1 -name audit -prune -o -name microvm -prune -o -print";
    assert_eq!(host.outside(files).ok(), "");
}

fn kill_each(variant: &str, victims: &[&str]) {
    let host = Host::new();
    let tier = host.prepare(variant);
    for victim in victims {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let flags = format!("{tier} --publish {port}:80");
        let mut command = host.sandboxed(&flags, "sleep 300 & echo ready; read line");
        let mut running = Running::of(command.stderr(Stdio::piped()));
        assert_eq!(running.line(), "ready");
        let (supervisor, processes) = (running.child.id(), descendants(running.child.id()));
        let pid = if *victim == "Bulkhead" { supervisor } else { find(&running, &[victim]) };
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        assert_eq!(running.wait(), Some(125).filter(|_| pid != supervisor), "{victim}");
        assert_nothing_is_left(&host, supervisor, &processes);
        std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    }
}

#[test]
fn a_kill_of_any_part_of_gvisor_leaves_nothing() {
    kill_each("gvisor", &["Bulkhead", "init", "bridge", "/runsc", "runsc-gofer", "runsc-sandbox"]);
}

#[test]
fn a_kill_of_any_part_of_a_machine_leaves_nothing() {
    kill_each("microvm", &["Bulkhead", "bridge", "qemu-system"]);
}

/// QEMU with a second control socket in the workspace, and a kernel that panics at an NMI.
const FRAIL_QEMU: &str = r#"#!/bin/bash
exec /usr/bin/qemu-system-x86_64 "${@/quiet/quiet sysctl.kernel.panic_on_unrecovered_nmi=1}" \
    -qmp unix:/guestPROJECT/control,server=on,wait=off"#;

#[test]
fn a_panic_of_the_guests_kernel_is_named_and_leaves_nothing() {
    let host = Host::new();
    let qemu = FRAIL_QEMU.replace("PROJECT", host.project.to_str().unwrap());
    let qemu = host.write("../monitor/qemu-system-x86_64", qemu);
    let mut command = host.sandboxed(&host.prepare("microvm"), "sleep 300 & echo ready; read line");
    command.env("PATH", format!("{}:{SYSTEM_PATH}", qemu.parent().unwrap().display()));
    let mut running = Running::of(command.stderr(Stdio::piped()));
    assert_eq!(running.line(), "ready");
    let (supervisor, processes) = (running.child.id(), descendants(running.child.id()));

    let mut control = UnixStream::connect(host.path("control")).unwrap();
    fs::remove_file(host.path("control")).unwrap();
    control.write_all(br#"{"execute": "qmp_capabilities"} {"execute": "inject-nmi"}"#).unwrap();
    assert_eq!(running.wait(), Some(125));
    let mut said = String::new();
    running.child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert!(said.contains("Kernel panic"), "{said}");
    assert_nothing_is_left(&host, supervisor, &processes);
}

#[test]
fn a_kill_during_the_boot_leaves_nothing() {
    for variant in ["gvisor", "microvm"] {
        let host = Host::new();
        let mut running = host.start(&host.prepare(variant), "sleep 300");
        let supervisor = running.child.id();
        eventually("the monitor runs", || descendants(supervisor).len() > 2);
        let processes = descendants(supervisor);
        running.signal(Signal::TERM);
        running.wait();
        assert_nothing_is_left(&host, supervisor, &processes);
    }
}
