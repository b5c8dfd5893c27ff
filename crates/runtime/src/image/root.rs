//! An image as a sandbox's root. Whoever made the image chose its links, so every lookup here is
//! held beneath its folder by the kernel.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bulkhead_image::{Image, Settings};
use bulkhead_jail::layout::Layout;
use bulkhead_plan::Plan;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat2};
use rustix::io::Errno;

use super::{build, underlay};
use crate::error::{Error, Result, Step};
use crate::files::View;
use crate::{Home, Options, paths};

/// The sandbox's own folders, which hide what an image has there.
const REPLACED: [&str; 3] = ["/tmp", "/var/tmp", "/run"];

/// The files of an image, or of a build's copy of one. They stay while this lives.
#[derive(Clone, Debug)]
pub struct Root {
    image: Arc<Image>,
    handle: Arc<OwnedFd>,
    /// Its real path on the host.
    folder: PathBuf,
    pub is_draft: bool,
    /// Whether the image has files where the sandbox's home would go.
    pub has_home: bool,
}

impl Root {
    /// The root that `plan` asks for, unless that is the host's.
    pub fn of(plan: &Plan, options: &Options) -> Result<Option<Self>> {
        if plan.image.is_none() || options.draft.is_some() {
            return Ok(options.draft.clone());
        }
        let home = options.home.clone().or_else(Home::find);
        let home = home.ok_or_else(|| Error::Refused("an image needs BULKHEAD_HOME".into()))?;
        super::resolve(plan, &home, &|_| {})?.map(|image| Self::new(image, None)).transpose()
    }

    pub(super) fn new(image: Image, draft: Option<PathBuf>) -> Result<Self> {
        let (is_draft, folder) = (draft.is_some(), draft.unwrap_or_else(|| image.root()));
        let folder = paths::follow(&folder).step_on("find", &folder)?.real;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle = Arc::new(open(&folder, flags, Mode::empty()).step_on("open", &folder)?);
        let root = Self { image: image.into(), handle, folder, is_draft, has_home: false };
        Ok(Self { has_home: root.filled_folder("/home/user".as_ref()).is_some(), ..root })
    }

    pub fn settings(&self) -> &Settings {
        self.image.settings()
    }

    /// Puts the image beneath a layout that is otherwise complete.
    pub fn furnish(&self, layout: &mut Layout) -> Result<()> {
        if self.is_draft { build::furnish(self, layout) } else { underlay::add(self, layout) }
    }

    /// Where a path with no links in it is on the host.
    pub fn on_host(&self, real: &Path) -> PathBuf {
        self.folder.join(real.strip_prefix("/").unwrap_or(real)).components().collect()
    }

    /// Where `path` leads inside.
    pub fn real(&self, path: &Path) -> Option<PathBuf> {
        let found = self.look_up(path, OFlags::empty(), ResolveFlags::empty())?;
        let on_host = fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()?;
        Some(Path::new("/").join(on_host.strip_prefix(&self.folder).ok()?))
    }

    /// What is at `path`, if no link is on the way to it.
    pub(super) fn kind(&self, path: &Path) -> Option<FileType> {
        let found = self.look_up(path, OFlags::NOFOLLOW, ResolveFlags::NO_SYMLINKS)?;
        Some(FileType::from_raw_mode(fstat(found).ok()?.st_mode))
    }

    /// The host's path of the folder that `path` leads to, unless that is empty.
    pub fn filled_folder(&self, path: &Path) -> Option<PathBuf> {
        Some(self.on_host(&self.real(path)?)).filter(|folder| is_filled(folder))
    }

    /// The regular file that `path` leads to, if it is at most `limit` bytes.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> Option<Vec<u8>> {
        paths::read(self.on_host(&self.real(path.as_ref())?), limit).ok()
    }

    fn look_up(&self, path: &Path, flags: OFlags, resolve: ResolveFlags) -> Option<OwnedFd> {
        let (flags, resolve) =
            (flags | OFlags::PATH | OFlags::CLOEXEC, resolve | ResolveFlags::IN_ROOT);
        loop {
            match openat2(&*self.handle, path, flags, Mode::empty(), resolve) {
                // A `..` in a link met a rename or a mount somewhere on the machine.
                Err(Errno::AGAIN) => {}
                found => return found.ok(),
            }
        }
    }

    /// Its `WORKDIR`. That of `/` is what an image has when it names none.
    pub(super) fn workdir(&self) -> Option<PathBuf> {
        let mut folder = PathBuf::from("/");
        for part in Path::new(&self.settings().working_dir).components() {
            match part {
                Component::ParentDir => _ = folder.pop(),
                part => folder.push(part),
            }
        }
        Some(folder.components().collect()).filter(|folder: &PathBuf| folder.parent().is_some())
    }
}

/// Whether a path lies in one of the folders that init makes, and no image has a say in.
pub(super) fn is_kernels(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder))
}

pub(super) fn is_filled(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

/// Where commands start, if not where they do by default. As Docker does, this makes an image's
/// working directory if it is missing.
pub fn start_folder(view: &mut View, plan: &Plan) -> Option<PathBuf> {
    if plan.workdir.is_some() {
        return plan.workdir.clone();
    }
    let root = view.image.clone()?;
    let folder = root.workdir()?;
    let replaced = || REPLACED.map(Path::new).into_iter().chain([view.home()]);
    let shows = root.real(&folder).is_some() && !replaced().any(|it| folder.starts_with(it));
    let is_ours = replaced().any(|it| it == folder) || is_kernels(&folder);
    if !shows && !is_ours && !root.is_draft {
        view.scratch(&folder, 0o755);
    }
    Some(folder)
}
