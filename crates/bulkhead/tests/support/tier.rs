//! The tier that the behaviour tests run on. `scripts/conformance` goes through all of them.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Host, Ran, installed};

/// The value of `BULKHEAD_TEST_TIER`.
pub static CHOSEN: LazyLock<String> =
    LazyLock::new(|| std::env::var("BULKHEAD_TEST_TIER").unwrap_or("native".into()));

/// The flags for one way to run a tier.
pub fn flags(variant: &str) -> String {
    match variant {
        "native" => String::new(),
        "gvisor-2024" | "gvisor-current" => "--tier gvisor".into(),
        "microvm" | "microvm-warm" => "--tier microvm --accel tcg".into(),
        "microvm-kvm" => "--tier microvm --accel kvm".into(),
        "firecracker" => "--tier microvm --monitor firecracker".into(),
        tier => format!("--tier {tier}"),
    }
}

/// The name of the chosen tier in a report.
pub fn name() -> String {
    flags(&CHOSEN).split(' ').nth(1).unwrap_or("native").into()
}

/// Fails before a test can probe the host's own init, on a tier with no PID namespace.
#[track_caller]
pub fn needs_own_pid_1() {
    assert_ne!(name(), "process", "pid 1 is the host's");
}

impl Host {
    /// Gives this caller what `variant` needs, and returns its flags.
    pub fn prepare(&self, variant: &str) -> String {
        if let Some(newer) = runsc(variant) {
            let folder = self.monitor.get_or_init(|| tempfile::tempdir_in("/var/tmp").unwrap());
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
            copy(&newer, &folder.path().join("runsc"));
            let sidecars = folder.path().join("gvisor-bin");
            for file in fs::read_dir(newer.with_file_name("gvisor-bin")).into_iter().flatten() {
                let file = file.unwrap();
                fs::create_dir_all(&sidecars).unwrap();
                copy(&file.path(), &sidecars.join(file.file_name()));
            }
        }
        if flags(variant).contains("microvm") {
            let shared = machine(self, variant == "microvm-warm");
            for part in ["kernel"].into_iter().chain((variant == "microvm-warm").then_some("warm"))
            {
                let folder = self.folder(&format!("../state/microvm/{part}"));
                for file in fs::read_dir(shared.join(part)).unwrap().flatten() {
                    copy(&file.path(), &folder.join(file.file_name()));
                }
            }
        }
        flags(variant)
    }
}

/// The `runsc` of a variant that does not use the system's.
fn runsc(variant: &str) -> Option<PathBuf> {
    match variant {
        "gvisor-2024" => Some(installed("test-backports/usr/bin/runsc")),
        "gvisor-current" => {
            let named = std::env::var("BULKHEAD_TEST_RUNSC").expect("set BULKHEAD_TEST_RUNSC");
            Some(fs::canonicalize(named).unwrap())
        }
        _ => None,
    }
}

fn copy(from: &Path, to: &Path) {
    if fs::hard_link(from, to).is_err() && !to.exists() {
        Ran::of(Command::new("cp").arg("-p").args([from, to])).clean();
    }
}

/// What `bulkhead setup microvm` makes, once for all the tests of this build.
fn machine(host: &Host, warm: bool) -> PathBuf {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("machine");
    fs::create_dir_all(&home).unwrap();
    let lock = File::create(home.join("lock")).unwrap();
    lock.lock().unwrap();
    let build = fs::metadata(&host.binary).unwrap();
    let build = format!("{} {}", build.mtime(), build.mtime_nsec());
    let kernel = format!("--kernel {}", installed("test-kernel").display());
    let steps = [("cold", &*kernel), ("warm", "--warm --accel tcg --cpus none")];
    for (stamp, flags) in steps.into_iter().take(1 + usize::from(warm)) {
        if fs::read_to_string(home.join(stamp)).is_ok_and(|made_by| made_by == build) {
            continue;
        }
        let mut setup = Command::new(&host.binary);
        setup.args(["setup", "microvm", "--no-policy"]).args(flags.split(' '));
        Ran::of(setup.env("BULKHEAD_HOME", &home)).ok();
        fs::write(home.join(stamp), &build).unwrap();
    }
    // The links to these are another user's too.
    for file in fs::read_dir(home.join("microvm/warm")).into_iter().flatten().flatten() {
        fs::set_permissions(file.path(), fs::Permissions::from_mode(0o644)).unwrap();
    }
    home.join("microvm")
}
