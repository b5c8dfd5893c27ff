//! Writes the sandbox's system-wide git settings.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use bulkhead_sys::deferred::near_gate;
use globset::GlobBuilder;

use super::checkout_of;
use super::config::{self, Setting, write};
use crate::files::View;
use crate::paths;

const FILE: &str = "/etc/gitconfig";
const IGNORED: &str = "/etc/git/ignore";
const MAX_INCLUDES: usize = 32;
/// The caller's settings that decide what a commit holds. None is a credential.
const CARRIED: [&str; 18] = [
    "user.name",
    "user.email",
    "author.name",
    "author.email",
    "committer.name",
    "committer.email",
    "init.defaultbranch",
    "core.autocrlf",
    "core.eol",
    "pull.rebase",
    "pull.ff",
    "push.default",
    "push.autosetupremote",
    "merge.conflictstyle",
    "filter.lfs.clean",
    "filter.lfs.smudge",
    "filter.lfs.process",
    "filter.lfs.required",
];
/// `git gc` would otherwise fail on the read-only records of other checkouts.
const NO_EXPIRY: [&str; 3] =
    ["gc.reflogexpire", "gc.reflogexpireunreachable", "gc.worktreepruneexpire"];
const FROM_VARIABLES: [(&str, &str); 4] = [
    ("author.name", "GIT_AUTHOR_NAME"),
    ("author.email", "GIT_AUTHOR_EMAIL"),
    ("committer.name", "GIT_COMMITTER_NAME"),
    ("committer.email", "GIT_COMMITTER_EMAIL"),
];

/// `repository` is the workspace's git folder, and `hidden` the files that got a stand-in.
pub fn configure(
    view: &mut View,
    home: Option<&Path>,
    repository: Option<&Path>,
    hidden: &[PathBuf],
) {
    let xdg = paths::from_variable("XDG_CONFIG_HOME").or_else(|| Some(home?.join(".config")));
    let mut callers = Callers { home, repository, includes: 0, settings: BTreeMap::new() };
    callers.read(Path::new(FILE));
    match paths::from_variable("GIT_CONFIG_GLOBAL") {
        Some(global) => callers.read(&global),
        None => {
            [xdg.as_ref().map(|it| it.join("git/config")), home.map(|it| it.join(".gitconfig"))]
                .iter()
                .flatten()
                .for_each(|file| callers.read(file))
        }
    }

    // The host's other users all appear as `nobody`, and git would refuse their checkouts.
    let mut text = write("safe.directory", "*");
    text.extend(NO_EXPIRY.map(|key| write(key, "never")));
    let set = CARRIED.iter().filter_map(|key| Some((*key, callers.settings.get(*key)?.clone())));
    let passed = FROM_VARIABLES.iter().filter_map(|(key, name)| Some((*key, env::var(name).ok()?)));
    text.extend(set.chain(passed).map(|(key, value)| write(key, &value)));

    let named = callers.settings.get("core.excludesfile").map(|path| callers.expand(path));
    let ignored = named.or_else(|| Some(xdg?.join("git/ignore")));
    let ignored = ignored.and_then(|file| paths::read(file, 1 << 20).ok()).unwrap_or_default();
    if !ignored.is_empty() {
        text += &write("core.excludesfile", IGNORED);
        view.add_file(IGNORED, &*ignored);
    }
    text += &disguise(view, hidden, &ignored);
    view.add_file(FILE, text);
    // A git that was built for another prefix looks elsewhere.
    view.set("GIT_CONFIG_SYSTEM", FILE);
}

/// Makes git take each stand-in for the file that is in the index, or ignore it, so that a status
/// is clean and no commit blanks a file.
fn disguise(view: &mut View, hidden: &[PathBuf], ignored: &[u8]) -> String {
    let mut checkouts: BTreeMap<PathBuf, Vec<String>> = BTreeMap::new();
    for file in hidden {
        if let Some((top, own)) = checkout_of(file) {
            let pattern = format!("/{}", literal(file.strip_prefix(top).unwrap_or(file)));
            checkouts.entry(own).or_default().push(pattern);
        }
    }
    let mut text = String::new();
    for (index, (own, patterns)) in checkouts.iter().enumerate() {
        let [settings, attributes, ignore] =
            ["config", "attributes", "ignore"].map(|kind| format!("/etc/git/{index}.{kind}"));
        let filtered: String =
            patterns.iter().map(|it| format!("{it} filter=bulkhead\n")).collect();
        view.add_file(&attributes, filtered);
        view.add_file(&ignore, [ignored, b"\n", patterns.join("\n").as_bytes()].concat());
        let own_settings = [
            ("core.attributesfile", &*attributes),
            ("core.excludesfile", &ignore),
            ("filter.bulkhead.clean", "git cat-file blob :%f"),
            ("filter.bulkhead.smudge", "cat"),
            ("filter.bulkhead.required", "true"),
        ];
        view.add_file(&settings, own_settings.map(|(key, value)| write(key, value)).concat());
        text += &write(&format!("includeif.gitdir:{}.path", literal(own)), &settings);
    }
    text
}

/// A git pattern for one path, with no space or line break in it.
fn literal(path: &Path) -> String {
    let mut pattern = String::new();
    for c in path.to_string_lossy().chars() {
        match c {
            '*' | '?' | '[' | '\\' => pattern.extend(['\\', c]),
            _ if c.is_ascii_whitespace() || c == char::REPLACEMENT_CHARACTER => pattern.push('?'),
            _ => pattern.push(c),
        }
    }
    pattern
}

/// The caller's own settings, as git would see them in the workspace.
struct Callers<'a> {
    home: Option<&'a Path>,
    repository: Option<&'a Path>,
    includes: usize,
    settings: BTreeMap<String, String>,
}

impl Callers<'_> {
    fn read(&mut self, file: &Path) {
        let folder = file.parent().unwrap_or(file);
        for Setting { key, value } in config::read(file) {
            let condition = key.strip_prefix("includeif.").and_then(|it| it.strip_suffix(".path"));
            if key != "include.path" && !condition.is_some_and(|it| self.holds(it, folder)) {
                self.settings.insert(key, value);
            } else if self.includes < MAX_INCLUDES {
                self.includes += 1;
                self.read(&folder.join(self.expand(&value)));
            }
        }
    }

    fn holds(&self, condition: &str, folder: &Path) -> bool {
        let Some((repository, (kind, pattern))) = self.repository.zip(condition.split_once(':'))
        else {
            return false;
        };
        let matches = |pattern: &str, text: &Path| {
            let mut glob = GlobBuilder::new(pattern);
            let glob = glob.literal_separator(true).case_insensitive(kind == "gitdir/i").build();
            glob.is_ok_and(|glob| near_gate(|| glob.compile_matcher()).is_match(text))
        };
        if let Some(pattern) = pattern.strip_prefix("remote.*.url:").filter(|_| kind == "hasconfig")
        {
            let is_url = |it: &&Setting| it.key.starts_with("remote.") && it.key.ends_with(".url");
            let settings = config::read(&repository.join("config"));
            return settings.iter().filter(is_url).any(|url| matches(pattern, url.value.as_ref()));
        }
        let mut full = match pattern.strip_prefix("./") {
            Some(beside) => folder.join(beside),
            None => Path::new("**").join(self.expand(pattern)),
        };
        full.extend(pattern.ends_with('/').then_some("**"));
        kind.starts_with("gitdir") && matches(&full.to_string_lossy(), repository)
    }

    fn expand(&self, path: &str) -> PathBuf {
        let in_home = path.strip_prefix("~/").zip(self.home);
        in_home.map_or_else(|| path.into(), |(rest, home)| home.join(rest))
    }
}
