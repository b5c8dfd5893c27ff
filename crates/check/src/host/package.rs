//! The distribution's package that a program came from.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;

use super::tool;
use crate::source::read_bounded;

pub(super) struct Package {
    pub version: String,
    /// Newest entry first. Slim installations leave it out.
    pub changelog: Option<String>,
}

impl Package {
    /// Asks the first of dpkg and RPM in `folders` that knows the program.
    pub fn owning(program: &Path, folders: &[PathBuf]) -> Option<Self> {
        let find =
            |name| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        find("dpkg-query")
            .and_then(|dpkg| of_dpkg(&dpkg, program))
            .or_else(|| of_rpm(&find("rpm")?, program))
    }
}

fn of_dpkg(dpkg: &Path, program: &Path) -> Option<Package> {
    let ask = |words: [&OsStr; 2]| tool::output(dpkg, &words);
    // A package may list `/sbin/x` for what is now `/usr/sbin/x`.
    let before_merge = program.strip_prefix("/usr").map(|rest| Path::new("/").join(rest));
    let owner = [Some(program.to_owned()), before_merge.ok()]
        .into_iter()
        .flatten()
        .find_map(|path| ask(["--search".as_ref(), path.as_ref()]))?;
    let name = owner.lines().find(|line| !line.contains("diversion"))?.split([':', ',']).next()?;
    let version = ask(["--show".as_ref(), name.as_ref()])?.split_whitespace().nth(1)?.to_owned();
    let listed = ask(["--listfiles".as_ref(), name.as_ref()]).unwrap_or_default();
    let usual = format!("/usr/share/doc/{name}/changelog.Debian.gz");
    let path = listed.lines().find(|path| path.ends_with("/changelog.Debian.gz")).unwrap_or(&usual);
    let changelog = File::open(path).and_then(|file| read_bounded(GzDecoder::new(file))).ok();
    Some(Package {
        version,
        changelog: changelog.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
    })
}

fn of_rpm(rpm: &Path, program: &Path) -> Option<Package> {
    let ask =
        |option: &str| tool::output(rpm, &["-qf".as_ref(), option.as_ref(), program.as_ref()]);
    let version = ask("--queryformat=%{VERSION}-%{RELEASE}")?.trim().to_owned();
    Some(Package { version, changelog: ask("--changelog").filter(|text| !text.trim().is_empty()) })
}
