//! Tells what happened in a run: a few lines for the user, and the `--report` file.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_plan::report::{Denied, Report};
use rustix::fs::{AtFlags, Mode, OFlags, open, openat, unlinkat};

use crate::error::Error;
use crate::output::{json_text, shown};

/// Lines in each list on stderr. The report has them all.
const LISTED: usize = 8;

/// What was denied and what should be reviewed, one message each.
pub fn summarise(report: &Report) -> impl Iterator<Item = String> {
    let here = || std::env::current_dir().unwrap_or_default();
    let file = |path: &PathBuf| shown(path.strip_prefix(here()).unwrap_or(path));
    let changed =
        "the sandbox changed files that programs on the host run by themselves; review them";
    let denied = list("denied on the network", &report.denied, denial);
    denied.into_iter().chain(list(changed, &report.review, file))
}

fn denial(Denied { target, reason, flag, count, .. }: &Denied) -> String {
    let times = if *count > 1 { format!(", {count} times") } else { String::new() };
    let fix = flag.as_ref().map(|flag| format!("; to allow it, add {flag}")).unwrap_or_default();
    shown(format!("{target} ({reason}{times}){fix}"))
}

fn list<T>(title: &str, items: &[T], line: impl Fn(&T) -> String) -> Option<String> {
    let lines: Vec<_> = items.iter().take(LISTED).map(line).collect();
    match items.len() {
        0 => None,
        1 => Some(format!("{title}: {}", lines[0])),
        ..=LISTED => Some(format!("{title}:\n  {}", lines.join("\n  "))),
        all => Some(format!(
            "{title}:\n  {}\n  and {} more, which --report lists",
            lines.join("\n  "),
            all - LISTED
        )),
    }
}

/// The file for `--report`. It is often in the workspace, where the sandbox can put a link or a
/// forgery in its place, so it is opened before the run and never looked up by its path again.
pub struct ReportFile {
    path: PathBuf,
    folder: OwnedFd,
    name: OsString,
    /// A pipe, a terminal or one of our own descriptors.
    stream: Option<File>,
}

impl ReportFile {
    pub fn prepare(path: &Path) -> Result<Self, Error> {
        Self::open(path).map_err(|cause| Error::io("write the report", path, cause))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?.to_owned();
        let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let folder =
            open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let is_device = ["/dev/fd", "/proc/self/fd", "/dev"].map(Path::new).contains(&parent);
        let is_special = path.symlink_metadata().is_ok_and(|it| !it.is_file() && !it.is_symlink());
        let stream = (is_device || is_special).then(|| File::options().append(true).open(path));
        let file = Self { path: path.into(), folder, name, stream: stream.transpose()? };
        // A stale report must not outlive a killed run, and a bad path should fail before it.
        if file.stream.is_none() {
            file.create()?;
            unlinkat(&file.folder, &file.name, AtFlags::empty())?;
        }
        Ok(file)
    }

    fn create(&self) -> io::Result<File> {
        _ = unlinkat(&self.folder, &self.name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(&self.folder, &self.name, flags, Mode::from_raw_mode(0o666))?.into())
    }

    pub fn write(mut self, report: &Report) -> Result<(), Error> {
        let text = json_text(&serde_json::to_value(report)?) + "\n";
        let written = match self.stream.take() {
            Some(mut stream) => stream.write_all(text.as_bytes()),
            None => self.replace(&text),
        };
        written.map_err(|cause| Error::io("write the report", &self.path, cause))
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let mut file = self.create()?;
        file.write_all(text.as_bytes())?;
        let (ours, named) = (file.metadata()?, self.path.metadata()?);
        match (ours.dev(), ours.ino()) == (named.dev(), named.ino()) {
            true => Ok(()),
            false => Err(io::Error::other("its folder was replaced during the run")),
        }
    }
}
