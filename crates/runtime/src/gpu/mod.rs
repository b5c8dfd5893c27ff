//! Grants a GPU: its devices, and the libraries that must match the host's driver.

mod cdi;
mod nvidia;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use bulkhead_jail::layout::{Cover, Grant, Node};
use bulkhead_plan::{Access, Plan, Tier};

use crate::error::{Error, Result, shown};
use crate::files::View;
use crate::paths;
use crate::secret_sources::can_change;

/// Links to the driver's libraries and programs. They stand in for a run of `ldconfig`, which
/// would be the image's own program, and cannot write to a read-only root.
const LIBRARIES: &str = "/.gpu/lib";
const PROGRAMS: &str = "/.gpu/bin";
/// For files whose own place is in a folder of the host's.
const ELSEWHERE: &str = "/.gpu/files";
/// The driver's libraries look here to see that it is loaded, and how memory is laid out.
const FROM_SYS: [&str; 4] = [
    "/sys/module/nvidia",
    "/sys/module/nvidia_uvm",
    "/sys/devices/system/memory",
    "/sys/devices/system/node",
];

/// What a GPU needs. The maps lead from a path inside to the host's.
#[derive(Default)]
struct Needs {
    /// Who says so, for messages.
    origin: String,
    devices: BTreeMap<PathBuf, PathBuf>,
    files: BTreeMap<PathBuf, PathBuf>,
    /// Further names for libraries, and the name that each stands for.
    aliases: BTreeMap<OsString, OsString>,
    env: BTreeMap<String, String>,
}

/// Adds the GPUs that `plan` names.
pub fn add(view: &mut View, plan: &Plan) -> Result<()> {
    if plan.gpu.is_empty() {
        return Ok(());
    }
    if plan.tier != Tier::Native {
        return Err(Error::Refused(format!("the {} tier cannot grant a GPU", plan.tier.name())));
    }
    let (folders, root) = (cdi::folders(), nvidia::root());
    if let Some(open) = folders.iter().chain(&root).find(|folder| can_change(view, folder)) {
        return Err(Error::Refused(format!(
            "{} decides what --gpu grants, and the sandbox could change it; move it out of the \
             workspace and any writable mount",
            shown(open)
        )));
    }
    let needs = match cdi::needs(&folders, &plan.gpu)? {
        Some(needs) => needs,
        None => nvidia::needs(root.as_deref().unwrap_or("/".as_ref()), &plan.gpu)?,
    };
    needs.env.iter().for_each(|(name, value)| view.set(name, value));
    needs.add_devices(view)?;
    needs.add_files(view)?;
    for folder in FROM_SYS.into_iter().filter(|folder| Path::new(folder).is_dir()) {
        view.add(folder, Node::HostFolder(folder.into()));
    }
    let devices: Vec<_> = needs.devices.keys().map(shown).collect();
    view.caveats.push(format!(
        "the GPU's kernel driver is exposed through {}, as {} asks; a flaw in that driver can \
         break out of the sandbox",
        devices.join(", "),
        needs.origin
    ));
    Ok(())
}

impl Needs {
    fn add_devices(&self, view: &mut View) -> Result<()> {
        if self.devices.is_empty() {
            return Err(Error::Refused(format!("{} names no device", self.origin)));
        }
        for (inside, host) in &self.devices {
            let (host, found) = self.locate(inside, host)?;
            if !found.file_type().is_char_device() || !inside.starts_with("/dev") {
                return Err(self.refusal(inside, "which is not a character device under /dev"));
            }
            // Root's sandbox is a stranger on the host, and in no group.
            let both = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
            let closed_to_strangers = rustix::process::geteuid().is_root() && found.mode() & 6 != 6;
            if closed_to_strangers || rustix::fs::access(&host, both).is_err() {
                view.warnings.push(format!(
                    "the sandbox cannot open {}; run as an ordinary user in that device's group",
                    shown(&host)
                ));
            }
            view.add(inside, Node::Device(host));
        }
        Ok(())
    }

    fn add_files(&self, view: &mut View) -> Result<()> {
        let (mut libraries, mut programs) = (BTreeMap::new(), BTreeMap::new());
        let mut by_host = BTreeMap::new();
        for (inside, host) in &self.files {
            // A socket would lead to a daemon of root's. `--mount` grants one by its path.
            if inside.starts_with("/run") || inside.starts_with("/var/run") {
                continue;
            }
            let (host, found) = self.locate(inside, host)?;
            if !found.is_file() && !found.is_dir() {
                continue;
            }
            let (at, name) = (show(view, inside, &host), inside.file_name().unwrap_or_default());
            let is_in = |folder: &str| inside.components().any(|it| it.as_os_str() == folder);
            if name.to_string_lossy().contains(".so") && !is_in("lib32") && !is_in("i386-linux-gnu")
            {
                libraries.insert(name.to_owned(), at.clone());
                by_host.insert(host, at);
            } else if found.is_file() && found.mode() & 0o111 != 0 {
                programs.insert(name.to_owned(), at);
            }
        }
        // A program asks for `libcuda.so.1`, which the host has as a link beside the real file.
        let folders: BTreeSet<_> = by_host.keys().filter_map(|host| host.parent()).collect();
        for folder in folders {
            for link in paths::list(folder).unwrap_or_default() {
                let real = link.kind.is_symlink().then(|| paths::real(folder.join(&link.name)));
                if let Some(at) = real.flatten().and_then(|real| by_host.get(&real)) {
                    libraries.entry(link.name).or_insert_with(|| at.clone());
                }
            }
        }
        for (name, meant) in &self.aliases {
            libraries.entry(name.clone()).or_insert_with(|| meant.into());
        }
        link_all(view, LIBRARIES, libraries, "LD_LIBRARY_PATH");
        link_all(view, PROGRAMS, programs, "PATH");
        Ok(())
    }

    /// The real path of `host`, and what it is.
    fn locate(&self, inside: &Path, host: &Path) -> Result<(PathBuf, fs::Metadata)> {
        let is_plain = inside.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
        if !inside.is_absolute() || inside.parent().is_none() || !is_plain || !host.is_absolute() {
            return Err(self.refusal(inside, "which is not a plain, absolute path"));
        }
        let found = paths::real(host).and_then(|real| Some((fs::metadata(&real).ok()?, real)));
        found.map(|(found, real)| (real, found)).ok_or_else(|| {
            self.refusal(host, "which does not exist; after a driver's upgrade, generate it anew")
        })
    }

    fn refusal(&self, path: &Path, why: &str) -> Error {
        Error::Refused(format!("{} names {}, {why}", self.origin, shown(path)))
    }
}

/// Shows a real host path, read-only, at `inside` if there is room. Returns where it shows.
fn show(view: &mut View, inside: &Path, host: &Path) -> PathBuf {
    let beyond = |start: &Path, real: PathBuf| Some(real.join(inside.strip_prefix(start).ok()?));
    let parents = || inside.ancestors().skip(1);
    let at = match &view.image {
        Some(image) => parents().find_map(|up| beyond(up, image.real(up)?)),
        None if view.shows(host) => return host.into(),
        None => parents().find_map(|up| beyond(up, paths::real(up)?)),
    };
    let at = at.filter(|at| view.holder(at).is_none());
    let at = at.or_else(|| beyond("/".as_ref(), ELSEWHERE.into())).unwrap_or_default();
    let mut grant = Grant::new(host, Access::ReadOnly);
    grant.as_owner = false;
    view.lend(grant, &at, Cover::Grant);
    at
}

/// Fills `folder` with links, and puts it first in the search path `variable`.
fn link_all(view: &mut View, folder: &str, links: BTreeMap<OsString, PathBuf>, variable: &str) {
    if links.is_empty() {
        return;
    }
    links.into_iter().for_each(|(name, to)| view.add(Path::new(folder).join(name), Node::Link(to)));
    let rest = view.env.get(variable).filter(|rest| !rest.is_empty()).cloned();
    let all: Vec<OsString> = [folder.into()].into_iter().chain(rest).collect();
    view.set(variable, all.join(":".as_ref()));
}
