//! Collects what a sandbox sees, in any order, and keeps track of where each host path shows.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::{Cover, Grant, Layout, Node};
use bulkhead_plan::Access;

use crate::image::Root;

const HOME: &str = "/home/user";
/// For when the host's `/home` is granted, or an image has files in that folder.
const SPARE_HOME: &str = "/run/home";
/// A stand-in is blank lines up to this length, and costs no memory beyond it.
const BLANK_BYTES: u64 = 64 << 10;

/// Part of the host that a sandbox sees.
pub struct Shown {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
    /// Whether the user asked for it, as against a system folder or a toolchain.
    pub asked: bool,
}

/// A sandbox's files and variables.
pub struct View {
    layout: Layout,
    folders: BTreeSet<PathBuf>,
    covers: Vec<(PathBuf, Cover)>,
    shown: Vec<Shown>,
    pub env: BTreeMap<String, OsString>,
    /// What the user should be told before the command starts.
    pub warnings: Vec<String>,
    /// What the report should say of grants that weaken the wall.
    pub caveats: Vec<String>,
    /// What takes the place of the host's system folders.
    pub image: Option<Root>,
    /// Whether the home and the temporary folders are stored, and so outlast the sandbox.
    pub kept: bool,
    /// Host paths that the sandboxes above this one can change, whether or not it is shown them.
    pub foreign: Vec<PathBuf>,
    /// Whether the home takes the place of what an image has there.
    home_is_fixed: bool,
}

impl View {
    pub fn new(scratch_bytes: u64) -> Self {
        let mut layout = Layout::default();
        layout.scratch_bytes = scratch_bytes;
        let folders = ["/".into(), "/dev".into()].into();
        let (covers, shown, env, warnings) = Default::default();
        Self {
            layout,
            folders,
            covers,
            shown,
            env,
            warnings,
            caveats: Vec::new(),
            image: None,
            kept: false,
            foreign: Vec::new(),
            home_is_fixed: false,
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.insert(name.into(), value.into());
    }

    /// Adds to the read-only root, with any missing parents.
    pub fn add(&mut self, at: impl AsRef<Path>, node: Node) {
        let at = at.as_ref();
        if let Some(parent) = at.parent().filter(|parent| !self.folders.contains(*parent)) {
            self.add(parent, Node::Folder);
        }
        if !matches!(node, Node::Folder) || self.folders.insert(at.into()) {
            self.layout.add(at, node);
        }
    }

    pub fn add_file(&mut self, at: impl AsRef<Path>, contents: impl Into<Vec<u8>>) {
        self.add(at, Node::File(contents.into()));
    }

    /// Shows a system folder, read-only, at its own path.
    pub fn add_system_folder(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        self.add(path, Node::HostFolder(path.into()));
        let (source, target) = (path.into(), path.into());
        self.shown.push(Shown { source, target, access: Access::ReadOnly, asked: false });
    }

    /// An empty, writable folder, unless a grant has taken its place.
    pub fn scratch(&mut self, at: impl Into<PathBuf>, mode: u32) {
        let at = at.into();
        if self.holder(&at).is_none() {
            self.covers.push((at, Cover::Scratch(mode)));
        }
    }

    /// The same, but in a sandbox that is kept it is the stored folder `name`.
    pub fn lasting(&mut self, name: &str, at: impl Into<PathBuf>, mode: u32) {
        let at = at.into();
        match self.kept && self.holder(&at).is_none() {
            true => self.covers.push((at, Cover::Own(name.into(), mode))),
            false => self.scratch(at, mode),
        }
    }

    /// One of the plan's own stored folders. This comes before any use of the home.
    pub fn store(&mut self, at: &Path) {
        if at == Path::new(HOME) {
            self.home_is_fixed = true;
        } else {
            let name = at.to_string_lossy().replace('%', "%25").replace('/', "%2f");
            self.lasting(&format!("at{name}"), at, 0o755);
        }
    }

    /// An empty, writable folder that holds this many bytes, whatever the others hold.
    pub fn capped(&mut self, at: impl Into<PathBuf>, bytes: u64) {
        self.covers.push((at.into(), Cover::Capped(bytes)));
    }

    /// Shows the workspace under a private layer. To the host it is read-only.
    pub fn review(&mut self, workspace: &Path) {
        self.show(Grant::new(workspace, Access::ReadOnly), workspace, true, Cover::Review);
    }

    /// Shows a volume, which is no part of the host's own files.
    pub fn volume(&mut self, source: &Path, target: PathBuf, access: Access) {
        self.covers.push((target, Cover::Grant(Grant::new(source, access))));
    }

    /// Shows something that the user asked for.
    pub fn grant(&mut self, source: &Path, target: &Path, access: Access) {
        self.show(Grant::new(source, access), target, true, Cover::Grant);
    }

    /// Shows part of a toolchain, as a [`Cover::Grant`] or a [`Cover::Cache`].
    pub fn lend(&mut self, grant: Grant, target: &Path, cover: fn(Grant) -> Cover) {
        self.show(grant, target, false, cover);
    }

    fn show(&mut self, grant: Grant, target: &Path, asked: bool, cover: fn(Grant) -> Cover) {
        let (source, access) = (grant.source.clone(), grant.access);
        self.shown.push(Shown { source, target: target.into(), access, asked });
        self.covers.push((target.into(), cover(grant)));
    }

    pub fn shown(&self) -> &[Shown] {
        &self.shown
    }

    /// The host paths that the sandbox can change.
    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        self.shown.iter().filter(|it| it.access == Access::ReadWrite).map(|it| &*it.source)
    }

    /// The sandbox's home.
    pub fn home(&self) -> &'static Path {
        let crowded = self.holder(Path::new("/home")).is_some()
            || self.image.as_ref().is_some_and(|image| image.has_home && !self.home_is_fixed);
        Path::new(if crowded { SPARE_HOME } else { HOME })
    }

    /// The part of the host that is on top at a path inside.
    pub fn holder(&self, inside: &Path) -> Option<&Shown> {
        let holders = self.shown.iter().filter(|it| inside.starts_with(&it.target));
        holders.max_by_key(|it| (it.target.as_os_str().len(), it.asked))
    }

    /// Whether a host path shows at that same path.
    pub fn shows(&self, host: &Path) -> bool {
        self.holder(host).is_some_and(|it| it.source == it.target)
    }

    /// Each path inside at which a real host path shows, and through what.
    pub fn places<'a>(&'a self, host: &Path) -> Vec<(PathBuf, &'a Shown)> {
        let place = |shown: &'a Shown| {
            let Shown { source, target, .. } = shown;
            let at: PathBuf = target.join(host.strip_prefix(source).ok()?).components().collect();
            std::ptr::eq(self.holder(&at)?, shown).then_some((at, shown))
        };
        self.shown.iter().filter_map(place).collect()
    }

    /// Covers a real host path wherever it shows.
    pub fn protect(&mut self, host: &Path, cover: &Cover) {
        let places: Vec<_> = self.places(host).into_iter().map(|(at, _)| at).collect();
        self.covers.extend(places.into_iter().map(|at| (at, cover.clone())));
    }

    /// Withholds the contents of a real host path. A file keeps its size, which git goes by.
    pub fn mask(&mut self, host: &Path, found: &Metadata) {
        if found.is_dir() {
            return self.protect(host, &Cover::EmptyFolder);
        }
        let (length, mode) = (found.len(), found.mode() & 0o111 | 0o444);
        let contents = vec![b'\n'; length.min(BLANK_BYTES) as usize];
        self.protect(host, &Cover::StandIn { contents, length, mode });
    }

    /// Keeps the folders above a real host path from being renamed, which would take it out from
    /// under the rule that protects it in the next run.
    pub fn pin(&mut self, host: &Path) {
        let mut pins = Vec::new();
        for (at, shown) in self.places(host).iter().filter(|(_, it)| it.access == Access::ReadWrite)
        {
            let above = at.ancestors().skip(1).take_while(|up| up.starts_with(&shown.target));
            pins.extend(above.filter(|up| *up != shown.target).map(|up| (up.into(), Cover::Pin)));
        }
        self.covers.extend(pins);
    }

    /// The steps in an order that init can follow: parents first, and protections over grants.
    pub fn into_layout(self) -> Layout {
        let Self { mut layout, mut covers, .. } = self;
        covers.sort_by(|(a, over_a), (b, over_b)| a.cmp(b).then(rank(over_a).cmp(&rank(over_b))));
        // A path sorts just before all that is beneath it.
        let mut emptied: Option<PathBuf> = None;
        let mut last = None;
        for (at, cover) in covers {
            let protection = rank(&cover) >= rank(&Cover::Pin);
            let key = Some((at.clone(), rank(&cover)));
            if protection && (key == last || emptied.as_ref().is_some_and(|it| at.starts_with(it)))
            {
                continue;
            }
            if matches!(cover, Cover::EmptyFolder) {
                emptied = Some(at.clone());
            }
            last = key;
            layout.cover(at, cover);
        }
        layout
    }
}

fn rank(cover: &Cover) -> u8 {
    match cover {
        Cover::Scratch(_) | Cover::Capped(_) | Cover::Own(..) => 0,
        Cover::Grant(_) | Cover::Cache(_) | Cover::Review(_) => 1,
        Cover::Pin => 2,
        Cover::Freeze => 3,
        _ => 4,
    }
}
