//! Finds files that changed during a run and that the host runs without being asked: on a git
//! command, on entering a folder, or on opening it in an editor.
//!
//! It goes by change times, which a sandbox cannot set, so a start records very little.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_plan::Report;
use rustix::time::{ClockId, clock_gettime};

use crate::git::config::{self, Setting};
use crate::paths::{self, Entry, Walk};

const FILES: &[&str] = &[
    ".bash_profile",
    ".bashrc",
    ".dir-locals.el",
    ".envrc",
    ".exrc",
    ".gdbinit",
    ".gitconfig",
    ".mcp.json",
    ".mise.toml",
    ".nvim.lua",
    ".pre-commit-config.yaml",
    ".profile",
    ".zprofile",
    ".zshenv",
    ".zshrc",
    "lefthook.yml",
    "mise.toml",
];
/// Folders, and the files in them that count. With none named, all do.
const FOLDERS: &[(&str, &[&str])] = &[
    (".cargo", &["config", "config.toml"]),
    (".claude", &["settings.json", "settings.local.json"]),
    (".codex", &["config.toml", "hooks.json"]),
    (".cursor", &["mcp.json", "hooks.json"]),
    (".devcontainer", &["devcontainer.json"]),
    (".gemini", &["settings.json"]),
    (".githooks", &[]),
    (".husky", &[]),
    (".idea", &["workspace.xml", "watcherTasks.xml"]),
    (".vscode", &["settings.json", "tasks.json", "launch.json", "mcp.json"]),
];
/// Packages bring their authors' editor settings, which nobody opens. Git folders count even here.
const DEPENDENCIES: [&str; 2] = ["node_modules", "site-packages"];
/// Git settings that run nothing, as section and name.
const HARMLESS: &[(&str, &[&str])] = &[
    ("user", &["name", "email"]),
    ("core", &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase"]),
    ("core", &["symlinks", "autocrlf", "eol", "sparsecheckout", "sparsecheckoutcone"]),
    ("branch", &["remote", "merge", "rebase", "description"]),
    ("remote", &["url", "fetch", "tagopt", "promisor", "partialclonefilter"]),
    ("submodule", &["url", "active"]),
    ("pull", &["rebase", "ff"]),
    ("push", &["default", "autosetupremote"]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig"]),
];
const GIT_SETTINGS: [&str; 2] = ["config", "config.worktree"];
/// How many folders are noted at the start, so that a change in them counts as a sign of a write.
const GLANCE: usize = 24;
/// How many are searched after such a sign.
const SEARCH: usize = 200_000;

/// An inode and its change time.
type Stamp = (u64, (i64, i64));

/// The state of a sandbox's writable folders at its start.
#[derive(Debug, Default)]
pub struct Watch {
    pub roots: Vec<PathBuf>,
    /// On the coarse clock that files get, so nothing later can bear an earlier time.
    start: (i64, i64),
    /// Files and folders near the top. These tell a write just before the start from one just after.
    stamps: BTreeMap<PathBuf, [Option<Stamp>; 2]>,
    settings: BTreeMap<PathBuf, Vec<Setting>>,
    /// Further files and hook folders to look at.
    extra: Vec<PathBuf>,
    free_inodes: Vec<Option<u64>>,
}

/// What a search found.
#[derive(Default)]
pub struct Findings {
    pub files: BTreeSet<PathBuf>,
    /// Whether it stopped at its limit.
    pub cut_short: bool,
}

impl Findings {
    pub fn add_to(self, report: &mut Report) {
        report.review = self.files.into_iter().collect();
        if self.cut_short {
            let note = "the workspace is too large to search in full for files that the host runs";
            report.notes.push(note.into());
        }
    }
}

impl Watch {
    pub fn begin(roots: Vec<PathBuf>) -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let mut watch = Self { start: (now.tv_sec, now.tv_nsec), ..Self::default() };
        let program = std::env::current_exe().ok();
        watch.extra.extend(program.filter(|it| roots.iter().any(|root| it.starts_with(root))));
        let mut near_top = Vec::new();
        for root in &roots {
            let mut walk = Walk::new(root);
            for _ in 0..GLANCE {
                let Some((folder, entries)) = walk.next() else { break };
                let entries = entries.unwrap_or_default();
                near_top.extend(entries.iter().flat_map(|entry| candidates(&folder, entry)));
                if is_git_folder(&entries) {
                    near_top.push(folder.join("commondir"));
                } else {
                    entries.iter().for_each(|entry| walk.enter(&folder, entry));
                }
                near_top.push(folder);
            }
            let own = root.join(".git");
            if own.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                watch.remember_git(&own, root);
            } else if root.join("HEAD").exists() {
                watch.remember_git(root, root);
            }
        }
        near_top.extend(watch.settings.keys().chain(&watch.extra).cloned());
        near_top.extend(watch.extra.iter().flat_map(|path| files_in(path)));
        watch.stamps = near_top.into_iter().map(|path| (path.clone(), stamps(&path))).collect();
        watch.roots = roots;
        watch.free_inodes = watch.count_free_inodes();
        watch
    }

    fn remember_git(&mut self, folder: &Path, top: &Path) {
        for file in GIT_SETTINGS.map(|name| folder.join(name)) {
            let settings = config::read(&file);
            let named =
                settings.iter().filter(|it| ["core.hookspath", "include.path"].contains(&&*it.key));
            let base = |it: &Setting| if it.key == "include.path" { folder } else { top };
            self.extra.extend(named.map(|it| base(it).join(&it.value)));
            self.settings.insert(file, settings);
        }
        self.extra.push(folder.join("hooks"));
    }

    fn count_free_inodes(&self) -> Vec<Option<u64>> {
        self.roots.iter().map(|root| rustix::fs::statvfs(root).ok().map(|it| it.f_ffree)).collect()
    }

    /// Call once the sandbox's processes are gone. `busy` says that they may have written.
    pub fn end(&self, busy: bool) -> Findings {
        let mut findings = Findings::default();
        if !busy && self.looks_untouched() {
            return findings;
        }
        let mut changed: Vec<_> = self.extra.iter().flat_map(|path| files_in(path)).collect();
        for root in &self.roots {
            let mut walk = Walk::new(root);
            let mut budget = SEARCH;
            while let Some((folder, entries)) = walk.next() {
                if budget == 0 {
                    findings.cut_short = true;
                    break;
                }
                budget -= 1;
                let Ok(entries) = entries else {
                    // A folder that can be entered but not listed would keep its files from us.
                    changed.extend(folder.is_dir().then_some(folder));
                    continue;
                };
                let is_git = is_git_folder(&entries);
                if is_git {
                    findings.files.extend(self.risky_settings(&folder));
                    changed.extend(files_in(&folder.join("hooks")));
                    changed.extend(redirection(&folder, &entries));
                }
                let ours = !folder.iter().any(|part| DEPENDENCIES.iter().any(|it| part == *it));
                for entry in &entries {
                    if ours || entry.is(".git") {
                        changed.extend(candidates(&folder, entry));
                    }
                    if !is_git
                        || entry.is("modules")
                        || entry.is("worktrees")
                        || !folder.ends_with(".git")
                    {
                        walk.enter(&folder, entry);
                    }
                }
            }
        }
        findings.files.extend(changed.into_iter().filter(|path| self.has_changed(path)));
        findings
    }

    fn looks_untouched(&self) -> bool {
        // A second change within one tick of the clock leaves the time as it was.
        let settled =
            |stamps: &[Option<Stamp>]| stamps.iter().flatten().all(|it| it.1 < self.start);
        self.free_inodes == self.count_free_inodes()
            && self.stamps.iter().all(|(path, before)| settled(before) && *before == stamps(path))
    }

    fn has_changed(&self, path: &Path) -> bool {
        let now = stamps(path);
        match self.stamps.get(path) {
            Some(before) => *before != now && now[0].is_some(),
            // Every such file near the top was recorded, so this one is new or was moved here.
            None if self.roots.iter().any(|root| {
                path.parent().and_then(Path::parent) == Some(root)
                    && path.parent().is_some_and(is_watched_folder)
            }) =>
            {
                true
            }
            None => now.iter().flatten().any(|(_, time)| *time >= self.start),
        }
    }

    /// The settings files of a git folder that have gained something that may run a program.
    fn risky_settings(&self, folder: &Path) -> Vec<PathBuf> {
        let risky = |file: &PathBuf| {
            let before = self.settings.get(file);
            if before.is_none() && !self.has_changed(file) {
                return false;
            }
            let before = before.map_or(&[][..], Vec::as_slice);
            let settings = config::read(file);
            settings.iter().any(|it| !before.contains(it) && !self.is_harmless(it, before, folder))
        };
        GIT_SETTINGS.map(|name| folder.join(name)).into_iter().filter(risky).collect()
    }

    fn is_harmless(
        &self,
        Setting { key, value }: &Setting,
        before: &[Setting],
        folder: &Path,
    ) -> bool {
        if key == "core.worktree" {
            let top = paths::real_or_future(&folder.join(value));
            return self.roots.iter().any(|root| top.starts_with(root));
        }
        let (section, name) = (key.split('.').next(), key.rsplit('.').next().unwrap_or_default());
        // A remote that changes its address would take the user's next push elsewhere.
        let redirects = name == "url" && before.iter().any(|it| it.key == *key);
        !redirects
            && HARMLESS.iter().any(|(it, names)| section == Some(it) && names.contains(&name))
    }
}

/// Whether the host runs the file at `path` in `workspace`, going by its name and by the settings
/// of the workspace's own repository.
pub fn runs_by_itself(workspace: &Path) -> impl Fn(&Path) -> bool {
    let mut watch = Watch::default();
    watch.remember_git(&workspace.join(".git"), workspace);
    move |path| {
        let is = |names: &[&str]| names.iter().any(|name| path.ends_with(name));
        let under = |name: &str| path.iter().any(|part| part == name);
        let in_folder = |(folder, names): &(&str, &[&str])| {
            path.ends_with(folder)
                || names.is_empty() && under(folder)
                || is(names) && path.parent().is_some_and(|up| up.ends_with(folder))
        };
        let is_gits = is(&[".git", "commondir", "config", "config.worktree"])
            || under("hooks") && path.extension().is_none_or(|it| it != "sample");
        under(".git") && is_gits
            || watch.extra.iter().any(|extra| workspace.join(path).starts_with(extra))
                && !under(".git")
            || !DEPENDENCIES.into_iter().any(under) && (is(FILES) || FOLDERS.iter().any(in_folder))
    }
}

fn is_git_folder(entries: &[Entry]) -> bool {
    let has = |name| entries.iter().any(|entry| entry.is(name));
    has("HEAD") && (has("objects") || has("commondir"))
}

fn is_watched_folder(folder: &Path) -> bool {
    FOLDERS.iter().any(|(name, _)| folder.ends_with(name))
}

/// A `commondir` makes git read another folder's settings. A linked worktree's is in order.
fn redirection(folder: &Path, entries: &[Entry]) -> Option<PathBuf> {
    let file = folder.join(&entries.iter().find(|entry| entry.is("commondir"))?.name);
    let usual = paths::read(&file, 64).is_ok_and(|text| text == b"../..\n");
    (!usual || !folder.parent()?.ends_with("worktrees")).then_some(file)
}

/// The files that the host may run because of one entry.
fn candidates(folder: &Path, entry: &Entry) -> Vec<PathBuf> {
    let path = || folder.join(&entry.name);
    if FILES.iter().any(|name| entry.is(name)) {
        return vec![path()];
    }
    if entry.is(".git") && !entry.kind.is_dir() {
        // Submodules and worktrees have one. The git folder that it names is judged by itself.
        let usual = |own: PathBuf| own.ancestors().skip(1).any(|up| up.ends_with(".git"));
        let named = crate::git::git_folder(folder);
        return if named.is_some_and(usual) { Vec::new() } else { vec![path()] };
    }
    match FOLDERS.iter().find(|(name, _)| entry.is(name)) {
        None => Vec::new(),
        Some((_, [])) => files_in(&path()),
        Some((_, names)) => names
            .iter()
            .map(|name| path().join(name))
            .filter(|it| it.symlink_metadata().is_ok())
            .collect(),
    }
}

/// The files in a folder, less git's samples; or the path itself, if it cannot be listed.
fn files_in(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = paths::list(path) else { return vec![path.into()] };
    let files = entries.iter().filter(|it| !it.kind.is_dir()).map(|it| path.join(&it.name));
    files.filter(|file| file.extension().is_none_or(|it| it != "sample")).collect()
}

/// Of the path, and of what it leads to if it is a link.
fn stamps(path: &Path) -> [Option<Stamp>; 2] {
    let stamp = |it: &Metadata| (it.ino(), (it.ctime(), it.ctime_nsec()));
    let own = fs::symlink_metadata(path).ok();
    let target = own.as_ref().filter(|it| it.is_symlink()).and_then(|_| fs::metadata(path).ok());
    [own, target].map(|found| found.as_ref().map(stamp))
}
