//! Debian's Linux 6.1 under emulation: cgroup v2, a systemd user session, an early Landlock, and
//! none at all, and AppArmor. The checks are in `guest/`.

#![cfg(target_arch = "x86_64")]

use crate::support::{Host, second_kernel};

fn boot(modules: &str) -> usize {
    second_kernel::boot(&Host::new(), modules)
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
