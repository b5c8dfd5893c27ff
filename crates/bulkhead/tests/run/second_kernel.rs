//! Debian's Linux 6.1 under emulation: cgroup v2, a systemd user session, an early Landlock, and
//! none at all, and AppArmor. The checks are in `guest/`.

#![cfg(target_arch = "x86_64")]

use std::process::Command;

use crate::support::{Host, Ran, installed};

const MACHINE: &str = "-accel tcg -M microvm,rtc=on,pit=on,pic=on -cpu qemu64 -m 768 -nodefaults \
                       -no-user-config -nographic -no-reboot -serial stdio";
const BOOT: &str = "console=ttyS0 loglevel=1 reboot=t panic=-1 tsc_early_khz=2500000";

/// Boots with these security modules, and returns how many checks passed. `part=` may follow them.
fn boot(modules: &str) -> usize {
    let (host, kernel) = (Host::new(), installed("test-kernel"));
    let pack = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/run/guest/pack");
    Ran::of(Command::new(pack).args([&kernel, &host.binary, &host.project])).clean();
    let files = std::fs::read_dir(kernel.join("boot")).unwrap().map(|it| it.unwrap().path());
    let image = files.filter(|it| it.to_str().unwrap().contains("vmlinuz")).max().unwrap();

    let mut qemu = Command::new("timeout");
    qemu.args(["600", "qemu-system-x86_64"]).args(MACHINE.split_whitespace());
    qemu.arg("-kernel").arg(image).arg("-initrd").arg(host.path("initrd"));
    let ran = Ran::of(qemu.args(["-append", &format!("{BOOT} lsm={modules}")]));
    assert!(!ran.ok().contains("FAILED"), "{}", ran.stdout);
    eprintln!("{}", ran.stdout);
    ran.stdout.lines().filter(|line| line.starts_with("ok ")).count()
}

#[test]
fn limits_and_egress_hold_on_cgroup_v2() {
    assert_eq!(boot("landlock,yama,apparmor"), 27);
}

#[test]
fn without_landlock_a_run_says_so_and_init_is_a_sealed_copy() {
    assert_eq!(boot("yama"), 4);
}

#[test]
fn apparmor_confines_commands_once_its_profiles_are_loaded() {
    assert_eq!(boot("landlock,yama,apparmor part=apparmor"), 15);
}

#[test]
fn stored_files_and_the_process_tier_work_on_an_older_kernel() {
    assert_eq!(boot("landlock,yama part=storage"), 11);
}

#[test]
fn a_server_in_a_container_gives_each_sandbox_a_cgroup() {
    assert_eq!(boot("landlock,yama part=pod"), 6);
}
