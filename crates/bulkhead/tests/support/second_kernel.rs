//! Debian's Linux 6.1 under emulation, with `tests/run/guest/checks` as its pid 1.

use std::process::Command;

use super::{Host, Ran, installed};

const MACHINE: &str = "-accel tcg -M microvm,rtc=on,pit=on,pic=on -cpu qemu64 -m 768 -nodefaults \
                       -no-user-config -nographic -no-reboot -serial stdio";
const BOOT: &str = "console=ttyS0 loglevel=1 reboot=t panic=-1 tsc_early_khz=2500000";

/// Boots with these security modules, and returns how many checks passed. `part=` may follow them.
/// The guest also gets what `initramfs/root` in the project holds.
pub fn boot(host: &Host, modules: &str) -> usize {
    let kernel = installed("test-kernel");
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
