//! The `process` tier: turns a layout into rights on the host's own paths, and refuses the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use bulkhead_jail::layout::{Bare, Cover, HostPath, Layout, Node, Placed};
use bulkhead_plan::{Access, Plan, WorkspaceMode};
use bulkhead_sys::landlock::Abi;

use crate::error::{Error, Result, Step, shown};
use crate::{Options, paths};

/// What the report says is weaker than on the native tier.
pub const CAVEATS: [&str; 7] = [
    "it runs as the caller's own user, also if that is root, though with no capability",
    "it can see the host's processes and their arguments, users, mounts and connections",
    "it can see the names, sizes and times of all the caller's files, but not list or read them",
    "it can read and change the project's bulkhead.toml, git's hooks and its records of other checkouts",
    "it can reach a Unix socket that the host makes in a writable grant during the run",
    "its home and temporary folder are on the host's disk, with no size limit",
    "its processes go on, without a network, if its broker is killed from outside",
];

const JAVA_STORE: &str = "/etc/bulkhead/cacerts";
const PREFIX: &str = "bulkhead-run-";
const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// The host's own, since no generated one can take their place. Its `hosts` would answer for the gateway.
const SHARED: [&str; 5] =
    ["/proc", "/etc/passwd", "/etc/group", "/etc/resolv.conf", "/etc/nsswitch.conf"];

fn refusal(what: impl std::fmt::Display) -> Error {
    Error::Refused(format!(
        "the process tier cannot enforce {what}; leave it out, or use another tier"
    ))
}

pub fn check(plan: &Plan, options: &Options) -> Result<()> {
    let moved = plan.mounts.iter().any(|mount| mount.source != mount.target);
    let beyond = [
        (options.carried.is_some(), "a long-lived sandbox"),
        (
            plan.workspace.as_ref().is_some_and(|it| it.mode == WorkspaceMode::Review),
            "--workspace-mode review",
        ),
        (plan.image.is_some() || options.draft.is_some(), "--image"),
        (!plan.volumes.is_empty(), "--volume"),
        (!plan.network.publish.is_empty(), "--publish"),
        (plan.limits.tmpfs.is_some(), "--tmpfs-size"),
        (!plan.stored.is_empty(), "stored folders"),
        (!plan.own.is_empty() || !plan.tools.is_empty(), "`bulkhead code`, or tools"),
        (moved, "a --mount at another path than its own"),
    ];
    if let Some((_, what)) = beyond.iter().find(|(asked, _)| *asked) {
        return Err(refusal(what));
    }
    let fix = crate::layers::fix(bulkhead_plan::Layer::Landlock);
    Abi::probe()
        .map(drop)
        .ok_or_else(|| Error::Refused(format!("the process tier needs Landlock; {fix}")))
}

/// The folder on the host that holds a sandbox's home, its temporary folder and its generated
/// files. It is removed on drop, so the sandbox must be gone by then.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// Gives `layout` its rights, and points `env` and `folder` at where things now are.
    pub fn furnish(
        plan: &Plan,
        layout: &mut Layout,
        env: &mut BTreeMap<String, OsString>,
        folder: &mut PathBuf,
    ) -> Result<Self> {
        let temporary = paths::real_or_future(&std::env::temp_dir());
        let scratch = Self::make(&temporary).step_on("make the sandbox's home in", &temporary)?;
        let home = PathBuf::from(env.get("HOME").cloned().unwrap_or_default());
        scratch.fill(layout, &home).step_on("write to", &scratch.path)?;
        let mut bare = rights(plan, layout)?;
        bare.readable.push(HostPath(scratch.path.clone()));
        bare.writable.extend([&*home, "/tmp".as_ref()].map(|inside| HostPath(scratch.at(inside))));
        layout.bare = Some(bare);

        for (name, value) in env.iter_mut().filter(|(name, _)| !plan.env.contains_key(*name)) {
            let moved = scratch.at(value.as_ref());
            if name != "PATH" && Path::new(value).is_absolute() && moved.exists() {
                *value = moved.into();
            }
        }
        env.entry("TMPDIR".into()).or_insert(scratch.at("/tmp".as_ref()).into());
        if let Some(store) = Some(scratch.at(JAVA_STORE.as_ref())).filter(|it| it.exists()) {
            let option = format!("-Djavax.net.ssl.trustStore={}", store.display());
            env.entry("JAVA_TOOL_OPTIONS".into()).or_insert(option.into());
        }
        // No UDP socket could be kept from other hosts, so names are looked up over TCP.
        env.insert("RES_OPTIONS".into(), "use-vc no-aaaa".into());
        if plan.workspace.is_none() && *folder == home {
            *folder = scratch.at(&home);
        }
        Ok(scratch)
    }

    fn make(parent: &Path) -> io::Result<Self> {
        // Those of runs that were killed. One gets its `tmp` only once it is locked.
        let own = rustix::process::geteuid().as_raw();
        for entry in paths::list(parent)?
            .iter()
            .filter(|it| it.kind.is_dir() && it.name.to_string_lossy().starts_with(PREFIX))
        {
            let path = parent.join(&entry.name);
            let lock =
                File::open(&path).ok().filter(|it| it.metadata().is_ok_and(|it| it.uid() == own));
            if let Some(_lock) =
                lock.filter(|it| path.join("tmp").exists() && it.try_lock().is_ok())
            {
                _ = bulkhead_store::remove_tree(&path);
            }
        }
        let path = parent.join(format!(
            "bulkhead-{}",
            crate::sandbox::made_up_name().map_err(io::Error::other)?
        ));
        DirBuilder::new().mode(0o700).create(&path)?;
        let lock = File::open(&path).and_then(|lock| lock.lock().map(|()| lock))?;
        Ok(Self { path, _lock: lock })
    }

    fn at(&self, inside: &Path) -> PathBuf {
        self.path.join(inside.strip_prefix("/").unwrap_or(inside))
    }

    fn fill(&self, layout: &Layout, home: &Path) -> io::Result<()> {
        let place = |inside: &Path| {
            let path = self.at(inside);
            path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
        };
        [home, "/tmp".as_ref()]
            .into_iter()
            .try_for_each(|inside| fs::create_dir_all(self.at(inside)))?;
        for Placed { at, what } in &layout.root {
            match what {
                // Git's settings name each other.
                Node::File(text) if at.starts_with("/etc/git") || at.ends_with("gitconfig") => {
                    let folder = self.at("/etc/git/".as_ref()).join("");
                    fs::write(
                        place(at)?,
                        String::from_utf8_lossy(text)
                            .replace("/etc/git/", &folder.to_string_lossy()),
                    )?;
                }
                Node::File(contents) => fs::write(place(at)?, contents)?,
                _ => {}
            }
        }
        for Placed { at, what } in &layout.covers {
            match what {
                Cover::Grant(grant) | Cover::Cache(grant) if grant.source != *at => {
                    symlink(&grant.source, place(at)?)?
                }
                Cover::StandIn { contents, .. } if at.ends_with("cacerts") => {
                    fs::write(place(JAVA_STORE.as_ref())?, contents)?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = bulkhead_store::remove_tree(&self.path);
    }
}

fn rights(plan: &Plan, layout: &Layout) -> Result<Bare> {
    let (mut bare, mut shown_whole, mut masked) = (Bare::default(), Vec::new(), Vec::new());
    bare.devices = DEVICES.iter().filter_map(paths::real).map(HostPath).collect();
    shown_whole.extend(SHARED.iter().filter_map(paths::real));
    for Placed { what, .. } in &layout.root {
        if let Node::HostFolder(source) | Node::HostFile(source) = what {
            shown_whole.extend(paths::real(source));
        }
    }
    let mut granted = Vec::new();
    for Placed { at, what } in &layout.covers {
        match what {
            Cover::Grant(grant) | Cover::Cache(grant) => {
                let source = grant.source.clone();
                granted.push((at, source.clone()));
                match grant.access {
                    _ if source.metadata().is_ok_and(|it| it.file_type().is_socket()) => {
                        bare.sockets.push(HostPath(source))
                    }
                    Access::ReadWrite => bare.writable.push(HostPath(source)),
                    Access::ReadOnly => shown_whole.push(source),
                }
            }
            // One with contents only adds to what is there, and variables point at a copy.
            Cover::StandIn { contents, .. } if contents.iter().any(|byte| *byte != b'\n') => {}
            Cover::StandIn { .. } | Cover::EmptyFolder => {
                let on_host = |(top, source): &(&PathBuf, PathBuf)| {
                    Some(source.join(at.strip_prefix(top).ok()?))
                };
                masked.push(
                    granted
                        .iter()
                        .rev()
                        .find_map(on_host)
                        .unwrap_or(at.clone())
                        .components()
                        .collect::<PathBuf>(),
                );
            }
            _ => {}
        }
    }
    // Landlock adds rights, and cannot take any from a part of a writable folder.
    let is_projects_policy = |path: &Path| {
        path.ends_with("bulkhead.toml") && plan.policy_files.iter().any(|it| it == path)
    };
    if let Some(path) =
        masked.iter().find(|path| bare.is_writable(path) && !is_projects_policy(path))
    {
        return Err(refusal(format_args!("hiding {}, which is in a writable folder", shown(path))));
    }
    let is_inner =
        |path: &&PathBuf| bare.is_writable(path) && !bare.sockets.iter().any(|it| it.0 == **path);
    let asked = plan.mounts.iter().filter(|it| it.access == Access::ReadOnly).map(|it| &it.source);
    let workspace =
        plan.workspace.iter().filter(|it| it.mode == WorkspaceMode::ReadOnly).map(|it| &it.path);
    let read_only: Vec<_> = asked.chain(workspace).filter_map(paths::real).collect();
    if let Some(path) = read_only.iter().find(is_inner) {
        return Err(refusal(format_args!(
            "keeping {} read-only, which is in a writable folder",
            shown(path)
        )));
    }
    shown_whole.into_iter().for_each(|path| show_around(&mut bare, path, &masked));
    Ok(bare)
}

/// Makes all of `path` readable but for what is `masked`, entry by entry on the way to that.
fn show_around(bare: &mut Bare, path: PathBuf, masked: &[PathBuf]) {
    if masked.iter().any(|mask| path.starts_with(mask)) {
        return;
    }
    if !masked.iter().any(|mask| mask.starts_with(&path)) {
        return bare.readable.push(HostPath(path));
    }
    for entry in paths::list(&path)
        .unwrap_or_default()
        .iter()
        .filter(|it| it.kind.is_dir() || it.kind.is_file())
    {
        show_around(bare, path.join(&entry.name), masked);
    }
    bare.listed.push(HostPath(path));
}
