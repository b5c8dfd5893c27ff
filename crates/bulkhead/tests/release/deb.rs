//! The `.deb`, in a Debian root of its own.

use crate::support::{Host, Ran, installed};
use crate::{SMOKE, built, with_deb_unpacked};

/// User namespaces are refused in a chroot, so this changes the root of a mount namespace.
const ENTER: &str = r#"set -e
mkdir root; mount --bind root root; cd root
tar -xf "$1" --exclude ./dev --exclude './usr/lib/*/libnode*' --exclude ./usr/share/nodejs
cp "$2" bulkhead.deb; cp ../smoke ../inside .
lent=(/usr/bin/{curl,systemd-sysusers,umount})
for file in "${lent[@]}" $(ldd "${lent[@]}" | grep -o ' /[^ ]*'); do
  [ -e ".$file" ] || install -D "$file" ".$file"
done
for folder in dev proc sys; do mkdir -p $folder; mount --rbind /$folder $folder; done
pivot_root . mnt; umount --lazy /mnt
exec env -i PATH=/usr/sbin:/usr/bin HOME=/root bash -e /inside"#;

const INSIDE: &str = r#"
ours() { find /etc /usr -path '*bulkhead*' \( -type f -o -type l \) | sort; }
dpkg --install /bulkhead.deb >&2
/smoke
setpriv --reuid bulkhead --regid bulkhead --clear-groups env HOME=/var/lib/bulkhead /smoke
ours | grep ^/etc

echo '# mine' >>/etc/bulkhead/server.toml
mkdir /etc/apparmor.d/abi; touch /etc/apparmor.d/abi/4.0
dpkg --install /bulkhead.deb >&2
tail -n1 /etc/bulkhead/server.toml
grep ^profile /etc/apparmor.d/bulkhead-userns

dpkg --purge bulkhead >&2
ours"#;

#[test]
fn it_installs_does_the_main_job_keeps_settings_and_is_purged() {
    let host = Host::new();
    host.write("smoke", SMOKE);
    host.write("inside", INSIDE);
    let mut enter = host.offline("unshare");
    enter.args(["--mount", "bash", "-c", ENTER, "enter"]);
    let ran = Ran::of(enter.args([installed("test-rootfs/debian.tar"), built(".deb")]));
    let expected = [
        "/usr/bin/bulkhead works",
        "/usr/bin/bulkhead works",
        "/etc/apparmor.d/bulkhead-jail",
        "/etc/bulkhead/server.toml",
        "# mine",
        r#"profile bulkhead-userns "/usr/bin/bulkhead" flags=(unconfined) {"#,
    ];
    assert_eq!(ran.ok().lines().collect::<Vec<_>>(), expected);
}

#[test]
fn its_profile_is_the_one_that_setup_writes() {
    let host = with_deb_unpacked();
    let packaged = host.read("../deb/etc/apparmor.d/bulkhead-jail");
    assert!(
        Ran::of(&mut host.bulkhead("setup apparmor --print"))
            .clean()
            .starts_with(packaged.trim_end())
    );
    host.outside("apparmor_parser --skip-kernel-load --skip-cache ../deb/etc/apparmor.d/*").ok();
}

#[test]
fn lintian_has_no_complaint() {
    let flags = ["--fail-on", "error,warning", "--allow-root"];
    Ran::of(Host::new().command("lintian").args(flags).arg(built(".deb"))).ok();
}
