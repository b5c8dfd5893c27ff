//! Compares the container runtimes on this machine with the known escapes.

mod advisories;
mod package;
mod tool;

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use advisories::{Advisories, Advisory, Version};
use package::Package;

use crate::report::{Finding, Report, Status};
use crate::rules::runtime_version::RULE;
use crate::text::listed;

const RUNTIMES: [&str; 4] = ["runc", "crun", "containerd", "podman"];
/// Daemons find runtimes here, though an ordinary user's `PATH` may not.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// One `runtime-version` finding for each runtime in the folders of `path`, and one more for each
/// further escape that it is open to.
pub fn check_host(path: &OsStr) -> Report {
    let advisories = Advisories::built_in();
    // A relative folder would run a program of the project that is being checked.
    let folders: Vec<_> =
        std::env::split_paths(path).filter(|folder| folder.is_absolute()).collect();
    let mut findings = Vec::new();
    for runtime in RUNTIMES {
        let found = folders.iter().filter_map(|folder| folder.join(runtime).canonicalize().ok());
        for program in found.filter(|path| is_program(path)).collect::<indexmap::IndexSet<_>>() {
            findings.extend(judge(runtime, &program, &advisories, &folders));
        }
    }
    if findings.is_empty() {
        findings.push(finding(
            "this host",
            Path::new(""),
            Status::Pass,
            format!("none of {} is installed", listed(&RUNTIMES)),
        ));
    }
    Report { findings, ..Report::default() }
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn judge(
    runtime: &str,
    program: &Path,
    advisories: &Advisories,
    folders: &[PathBuf],
) -> Vec<Finding> {
    let said = tool::output(program, &["--version".as_ref()]).unwrap_or_default();
    let Some((written, version)) = Version::find(&said) else {
        return vec![finding(
            runtime,
            program,
            Status::Unknown,
            "`--version` gave no version".into(),
        )];
    };
    let package = Package::owning(program, folders);
    let subject =
        format!("{runtime} {}", package.as_ref().map_or(written, |package| &package.version));
    let changelog = package.as_ref().map(|package| package.changelog.as_deref());
    let affecting = advisories.of(runtime).filter(|advisory| advisory.affects(&version));
    let (backported, open): (Vec<_>, Vec<_>) =
        affecting.partition(|own| changelog.flatten().is_some_and(|log| own.is_fixed_in(log)));
    let describe = |advisory: &&Advisory| {
        let (status, doubt) = match changelog {
            Some(None) => (
                Status::Unknown,
                "; the package's changelog, which would show a backport, is not installed",
            ),
            _ if advisory.minor => (Status::Warn, ""),
            _ => (Status::Fail, ""),
        };
        let Advisory { id, effect, fixed, .. } = advisory;
        finding(
            &subject,
            program,
            status,
            format!("{id}: {effect}; fixed in {}{doubt}", listed(fixed)),
        )
    };
    let mut findings: Vec<_> = open.iter().map(describe).collect();
    let backports = backported
        .iter()
        .map(|advisory| format!("{} is fixed by the package, says its changelog", advisory.id));
    let clean = open.is_empty().then(|| format!("no escape was known on {}", advisories.reviewed));
    findings.extend(
        backports.chain(clean).map(|message| finding(&subject, program, Status::Pass, message)),
    );
    findings
}

fn finding(subject: &str, program: &Path, status: Status, message: String) -> Finding {
    let fix = (status != Status::Pass)
        .then_some("install a release with the fix, or a package that has it backported");
    let file = program.to_string_lossy().into_owned();
    Finding {
        rule: RULE.id,
        status,
        subject: subject.into(),
        file,
        line: None,
        message,
        fix,
        waived: None,
    }
}
