//! The packaged unit, under real systemds on cgroup v2. The checks are in `guest`.

#![cfg(target_arch = "x86_64")]

use crate::support::{Host, Ran, installed, second_kernel};
use crate::with_deb_unpacked;

/// Adds the package's settings to the guest, and Debian 12's backported systemd in `/254`.
const FURNISH: &str = r#"set -e; root=$PWD/initramfs/root
mkdir -p "$root"/254/usr/{bin,lib/systemd,lib/x86_64-linux-gnu} "$root"/package
cp "$1"/lib/systemd/systemd "$root/254/usr/lib/systemd"
cp -r "$1"/usr/lib/*/systemd "$root/254/usr/lib/x86_64-linux-gnu"
cp ../deb/{lib/systemd/system/*,etc/bulkhead/*,usr/share/bulkhead/*.conf} "$root/package"
for file in /usr/bin/systemctl $(ldd /usr/bin/systemctl | grep -o ' /[^ ]*'); do
  install -D "$file" "$root/usr${file#/usr}"
done"#;

fn checks_passed(systemd: &str) -> usize {
    let host = with_deb_unpacked();
    host.write("initramfs/root/service", include_str!("guest"));
    Ran::of(host.command("bash").args(["-c", FURNISH, "-"]).arg(installed("test-backports")))
        .clean();
    second_kernel::boot(&host, &format!("landlock,yama part=service version={systemd}"))
}

#[test]
fn sandboxes_have_limits_and_outlast_a_restart() {
    assert_eq!(checks_passed("254"), 6);
}

#[test]
fn before_systemd_254_they_have_limits_and_their_files_outlast_it() {
    assert_eq!(checks_passed("252"), 6);
}

#[test]
fn systemd_finds_no_fault_in_the_unit() {
    let (host, new): (Host, _) = (with_deb_unpacked(), installed("test-backports/usr"));
    let mut analyze = host.command(new.join("bin/systemd-analyze"));
    analyze.env("LD_LIBRARY_PATH", new.join("lib/x86_64-linux-gnu/systemd"));
    analyze
        .args(["verify", "--man=no", "--recursive-errors=no", "--root"])
        .arg(host.path("../deb"));
    Ran::of(analyze.arg("bulkhead.service")).clean();
}
