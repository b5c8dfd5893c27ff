//! Shows the toolchains on the caller's `PATH`, read-only and without their credentials.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use bulkhead_jail::layout::{Cover, Grant};
use bulkhead_plan::{Access, Plan, Profile};

use super::{View, is_folder};
use crate::paths;

pub(super) const STANDARD_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Folders that hold a version manager and all its versions, and the variable that names each.
const MANAGERS: [(&str, &str); 9] = [
    (".pyenv", "PYENV_ROOT"),
    (".rbenv", "RBENV_ROOT"),
    (".nodenv", "NODENV_ROOT"),
    (".goenv", "GOENV_ROOT"),
    (".asdf", "ASDF_DATA_DIR"),
    (".volta", "VOLTA_HOME"),
    (".elan", "ELAN_HOME"),
    (".linuxbrew", "HOMEBREW_PREFIX"),
    ("share/mise", "MISE_DATA_DIR"),
];
/// Beside a `bin`, these mark the whole folder as one installation: conda, a virtualenv, Go, a
/// JDK and Maven.
const MARKERS: [&str; 5] = ["conda-meta", "pyvenv.cfg", "go.env", "jmods", "boot"];
/// Beside any other `bin`, only these are shown.
const COMPANIONS: [&str; 6] = ["lib", "lib64", "libexec", "include", "share", "conf/security"];
/// Where installers put the programs that `~/.local/bin` links to.
const IN_LOCAL: [&str; 5] = [
    "share/uv/python",
    "share/uv/tools",
    "share/pipx/venvs",
    "pipx/venvs",
    "share/claude/versions",
];
/// Settings in an installation that can hold a token or a password.
const CREDENTIALS: [&str; 9] = [
    ".condarc",
    ".mambarc",
    ".netrc",
    ".npmrc",
    "condarc",
    "pip.conf",
    "etc/npmrc",
    "credentials",
    "credentials.toml",
];

struct Lender<'a> {
    view: &'a mut View,
    callers_home: Option<&'a Path>,
    /// How Cargo's caches are shown.
    cargo_cache: fn(Grant) -> Cover,
}

/// The caller's variables that say where version managers are.
pub fn toolchain_variables() -> impl Iterator<Item = &'static str> {
    MANAGERS.iter().map(|(_, variable)| *variable)
}

/// Sets `PATH` to those of the caller's entries that exist inside, and then the standard ones.
pub fn add(view: &mut View, plan: &Plan, callers_home: Option<&Path>) {
    if view.image.is_some() {
        return;
    }
    // A writable layer is the dearest mount of a start, so it is for runs that may add to a cache.
    let builds = || plan.workspace.as_ref().is_some_and(|it| it.path.join("Cargo.toml").exists());
    let adds = plan.profile == Profile::Dev || plan.network.reaches_out() || builds();
    let cargo_cache = if adds { Cover::Cache } else { Cover::Grant };
    let mut lender = Lender { view, callers_home, cargo_cache };
    let callers = env::var_os("PATH").filter(|_| plan.toolchains).unwrap_or_default();
    let mut seen = Vec::new();
    let mut path = Vec::new();
    for entry in env::split_paths(&callers).chain(STANDARD_PATH.map(PathBuf::from)) {
        if entry.is_absolute() && !seen.contains(&entry) {
            path.extend(lender.entry(&entry));
            seen.push(entry);
        }
    }
    path.push(view.home().join(".local/bin"));
    let path: Vec<_> = path.iter().map(|entry| entry.as_os_str()).collect();
    view.set("PATH", path.join(OsStr::new(":")));
}

impl Lender<'_> {
    /// Shows what one entry needs, and returns the entry for the sandbox's `PATH`.
    fn entry(&mut self, entry: &Path) -> Option<PathBuf> {
        // A link in a granted folder may be a sandbox's work, so it is never followed out here.
        let granted = |path: &Path| {
            self.view.holder(path).is_some_and(|it| it.asked)
                || self.view.foreign.iter().any(|folder| path.starts_with(folder))
        };
        if STANDARD_PATH.map(Path::new).contains(&entry) || granted(entry) {
            return Some(entry.into());
        }
        let paths::Followed { real, links } = paths::follow(entry).ok()?;
        if links.iter().any(|link| granted(link)) || real.file_name() != entry.file_name() {
            return None;
        }
        if self.is_broad(&real) || real.as_os_str().as_bytes().contains(&b':') {
            return None;
        }
        self.toolchain(&real, entry);
        Some(real)
    }

    fn toolchain(&mut self, bin: &Path, as_written: &Path) {
        let prefix = bin.parent().unwrap_or(bin);
        let cargo_home = paths::from_variable("CARGO_HOME").and_then(paths::real);
        if prefix.ends_with(".cargo") || cargo_home.is_some_and(|home| home == prefix) {
            return self.rust(bin, prefix);
        }
        if self.view.shows(bin) {
            return;
        }
        if bin.starts_with("/nix/store") {
            return self.lend(Path::new("/nix/store"));
        }
        for (name, variable) in MANAGERS {
            let named = paths::from_variable(variable).filter(|root| bin.starts_with(root));
            let usual = || bin.ancestors().find(|up| up.ends_with(name)).map(Path::to_owned);
            if let Some(root) = named.filter(|root| !self.is_broad(root)).or_else(usual) {
                self.installation(&root);
                // Shims hold the path as it was written.
                let alias = as_written.ancestors().find(|up| up.ends_with(name));
                if let Some(alias) = alias.filter(|alias| *alias != root) {
                    self.lend_at(&root, alias, Cover::Grant);
                    self.mask_credentials(&root);
                }
                return self.view.set(variable, root);
            }
        }
        let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| bin.ends_with(name));
        if !is_bin || self.is_broad(prefix) {
            self.installation(bin);
        } else if prefix.ends_with(".local") {
            self.local(bin, prefix);
        } else if MARKERS.iter().any(|marker| prefix.join(marker).exists()) {
            self.installation(prefix);
        } else {
            self.lend(bin);
            COMPANIONS.iter().for_each(|name| self.lend(&prefix.join(name)));
        }
    }

    /// Cargo's home keeps its path, so that a `target` folder stays fresh inside and out.
    fn rust(&mut self, bin: &Path, cargo_home: &Path) {
        let taken = self.view.holder(cargo_home).is_some();
        let inside = if taken { self.view.home().join(".cargo") } else { cargo_home.to_owned() };
        self.view.scratch(&inside, 0o755);
        self.lend(bin);
        for cache in ["registry", "git"] {
            self.lend_at(&cargo_home.join(cache), &inside.join(cache), self.cargo_cache);
        }
        if taken {
            self.mask_credentials(cargo_home);
        }
        // The cache is filed by registry, so a mirror's is of no use without its setting.
        let settings = paths::read(cargo_home.join("config.toml"), 1 << 20).unwrap_or_default();
        let sources = cargo_sources(&String::from_utf8_lossy(&settings));
        if !sources.is_empty() && self.view.holder(&inside).is_none() {
            self.view.add_file(inside.join("config.toml"), sources);
        }
        self.view.set("CARGO_HOME", inside);

        let usual = || self.callers_home.map(|home| home.join(".rustup"));
        if let Some(rustup) =
            paths::from_variable("RUSTUP_HOME").or_else(usual).and_then(paths::real)
        {
            self.lend(&rustup);
            self.view.set("RUSTUP_HOME", rustup);
        }
    }

    /// `~/.local` also holds keyrings and histories, so only named parts of it are shown.
    fn local(&mut self, bin: &Path, local: &Path) {
        self.lend(bin);
        IN_LOCAL.iter().for_each(|name| self.lend(&local.join(name)));
        let pythons = local.join(IN_LOCAL[0]);
        if self.view.shows(&pythons) {
            self.view.set("UV_PYTHON_INSTALL_DIR", pythons);
        }
        // Python looks for `pip install --user` packages under the home.
        self.lend_at(&local.join("lib"), &self.view.home().join(".local/lib"), Cover::Cache);
        self.lend(&local.join("lib/node_modules"));
    }

    fn installation(&mut self, root: &Path) {
        self.lend(root);
        self.mask_credentials(root);
    }

    fn mask_credentials(&mut self, root: &Path) {
        let top = paths::list(root).unwrap_or_default();
        let likely =
            |path: &&&str| top.iter().any(|entry| Path::new(path).starts_with(&entry.name));
        for file in
            CREDENTIALS.iter().filter(likely).filter_map(|path| paths::real(root.join(path)))
        {
            if let Ok(found) = fs::metadata(&file) {
                self.view.mask(&file, &found);
            }
        }
    }

    fn lend(&mut self, folder: &Path) {
        self.lend_at(folder, folder, Cover::Grant);
    }

    fn lend_at(&mut self, folder: &Path, target: &Path, cover: fn(Grant) -> Cover) {
        let usable = || is_folder(folder) && paths::real(folder).is_some_and(|it| it == folder);
        if self.view.holder(target).is_none() && !self.is_broad(folder) && usable() {
            let mut grant = Grant::new(folder, Access::ReadOnly);
            grant.as_owner = self.callers_home.is_some_and(|home| folder.starts_with(home));
            self.view.lend(grant, target, cover);
        }
    }

    /// Whether a folder holds far more than a toolchain.
    fn is_broad(&self, folder: &Path) -> bool {
        folder.components().count() < 3 && !folder.ends_with("bin")
            || ["/proc", "/sys", "/dev", "/etc"].iter().any(|it| folder.starts_with(it))
            || ["/var/tmp", "/var/run"].map(Path::new).contains(&folder)
            || self.callers_home.is_some_and(|home| home.starts_with(folder))
    }
}

/// The `[source.*]` tables of Cargo's settings, or nothing if an address in them has a password.
fn cargo_sources(settings: &str) -> String {
    let mut wanted = false;
    let lines = settings.lines().map(str::trim).filter(|line| {
        if line.starts_with('[') {
            wanted = line.starts_with("[source.");
        }
        wanted && !line.starts_with('#')
    });
    let sources: String = lines.flat_map(|line| [line, "\n"]).collect();
    if sources.contains('@') { String::new() } else { sources }
}
