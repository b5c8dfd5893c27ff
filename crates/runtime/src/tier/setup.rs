//! Prepares the `microvm` tier: the guest's kernel, and warm snapshots.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};

use bulkhead_jail::layout::Layout;
use bulkhead_jail::{Notice, Shell};
use bulkhead_plan::text::Printable;
use bulkhead_plan::{Network, Plan};
use bulkhead_tiers::{Guest, kernel};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{FOLDER, Purpose, Wall, refused};
use crate::error::{Error, Result, Step, shown};
use crate::{Home, Options};

const PACKAGE: &str = "linux-image-cloud-amd64";

/// Whether [`prepare_kernel`] has been done.
pub fn has_kernel(home: &Home) -> bool {
    kernel::release(&home.path().join(FOLDER).join("kernel")).is_ok()
}

/// Prepares the guest's kernel, and returns its release.
///
/// `from` is a kernel's `.deb`, or a folder that holds its `boot` and `lib/modules`. Without one it
/// is Debian's cloud kernel where apt offers that, and else the host's own.
pub fn prepare_kernel(home: &Home, from: Option<&Path>, progress: &dyn Fn(&str)) -> Result<String> {
    let folder = home.create(FOLDER).step_on("create", home.path())?;
    let work = tempfile::Builder::new().prefix(".setup").tempdir_in(&folder);
    let work = work.step_on("write in", &folder)?;
    let (unpacked, new) = (work.path().join("package"), work.path().join("kernel"));
    let source = match from {
        Some(path) => fs::canonicalize(path).step_on("read", path)?,
        None => download(work.path(), progress)?.unwrap_or_else(|| "/".into()),
    };
    let root = if source.is_dir() { &source } else { &unpacked };
    if !source.is_dir() {
        progress(&format!("unpacking {}", shown(source.file_name().unwrap_or_default())));
        run(Command::new("dpkg-deb").arg("-x").arg(&source).arg(&unpacked))?;
    }
    fs::create_dir(&new).step_on("create", &new)?;
    let release = kernel::prepare(root, &new, progress).map_err(|error| {
        Error::Refused(format!("{}; --kernel names another", Printable(&error.to_string())))
    })?;
    // A sandbox that starts meanwhile finds the old kernel or the new one, and never none.
    let place = folder.join("kernel");
    renameat_with(CWD, &new, CWD, &place, RenameFlags::EXCHANGE)
        .or_else(|_| rustix::fs::rename(&new, &place))
        .step_on("replace", &place)?;
    _ = fs::remove_dir_all(folder.join("warm"));
    Ok(release)
}

/// apt checks the package against the distribution's signed index.
fn download(folder: &Path, progress: &dyn Fn(&str)) -> Result<Option<std::path::PathBuf>> {
    let depends = run(Command::new("apt-cache").args(["depends", PACKAGE])).unwrap_or_default();
    let mut names = depends.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let Some(package) = names.find(|name| name.starts_with("linux-image-")) else {
        progress(&format!("apt does not offer {PACKAGE}, so this host's own kernel is used"));
        return Ok(None);
    };
    progress(&format!("downloading {}", Printable(package)));
    run(Command::new("apt-get").args(["-qq", "download", package]).current_dir(folder))
        .map_err(|error| Error::Refused(format!("{error}; as root, run `apt-get update`")))?;
    let mut files = fs::read_dir(folder).step_on("read", folder)?.flatten();
    Ok(files.next().map(|file| file.path()))
}

fn run(command: &mut Command) -> Result<String> {
    let program = shown(command.get_program());
    let output = command.env("LC_ALL", "C").stdin(Stdio::null()).output();
    let output = output.step(&format!("run {program}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let last = said.lines().last().unwrap_or_default();
        return Err(Error::Refused(format!("{program} failed: {}", Printable(last))));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Boots the plan's machine with no sandbox in it, and saves it. Later sandboxes with the same
/// memory, processors and acceleration start from there. Returns the snapshot's size.
pub fn warm_up(plan: &Plan, options: &Options) -> Result<u64> {
    let mut plan = plan.clone();
    (plan.network, plan.limits.timeout) = (Network::default(), None);
    let wall = Wall::choose(&plan, options, Purpose::WarmingUp)?;
    let Some((guest, path)) = wall.guest().and_then(|it| Some((it, Guest::warm_path(it)?))) else {
        return Err(Error::Refused("only QEMU's machine has warm snapshots".into()));
    };
    let (mut outer, mut layout) = (wall.outer(&plan).into_owned(), Layout::default());
    outer.limits.millicpus = None;
    let shell = Shell::new(&outer, &options.launcher)?;
    layout.scratch_bytes = 1 << 20;
    guest.furnish(&plan, shell.runs_as_stranger(), &mut layout).map_err(refused)?;
    let mut jail = shell.furnish(&outer, layout)?;

    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).step_on("create", folder)?;
    let file = tempfile::NamedTempFile::new_in(folder).step_on("write in", folder)?;
    jail.receive()?;
    jail.save_memory(Some(file.as_fd()))?;
    let (Notice::MemorySaved(saved), _) = jail.receive()? else {
        return Err(bulkhead_jail::Error::InitLost.into());
    };
    saved.map_err(|why| Error::Refused(format!("cannot save the machine: {}", Printable(&why))))?;
    // Those of an earlier Bulkhead or QEMU would never be used again.
    let build = |path: &Path| Some(path.file_name()?.to_str()?.split_once('-')?.0.to_owned());
    let others = fs::read_dir(folder).step_on("read", folder)?.flatten().map(|it| it.path());
    for old in others.filter(|other| build(other).is_some_and(|it| Some(it) != build(path))) {
        _ = fs::remove_file(old);
    }
    let whole = file.as_file().sync_all().and_then(|()| Ok(file.persist(path)?.metadata()?.len()));
    whole.step_on("write", path)
}
