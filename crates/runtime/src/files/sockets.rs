//! Keeps a sandbox from the host's Unix sockets, and above all from a container engine's, which
//! gives its client the whole machine.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use bulkhead_jail::layout::Cover;

use super::grants::refusal;
use super::{View, is_folder};
use crate::error::{Result, Step, shown};
use crate::paths::{self, Followed, Walk};

/// A socket is an engine's if its name starts with one of these.
const ENGINES: [&str; 9] = [
    "docker",
    "containerd",
    "podman",
    "io.podman",
    "crio",
    "cri-dockerd",
    "buildkitd",
    "lxd",
    "unix.socket",
];
/// In `/run`, or for a rootless engine in `$XDG_RUNTIME_DIR`.
const IN_RUN: [&str; 7] = [
    "docker.sock",
    "docker/containerd/containerd.sock",
    "containerd/containerd.sock",
    "k3s/containerd/containerd.sock",
    "podman/podman.sock",
    "crio/crio.sock",
    "buildkit/buildkitd.sock",
];
const IN_HOME: [&str; 3] =
    [".docker/run/docker.sock", ".docker/desktop/docker.sock", ".colima/default/docker.sock"];
const VARIABLES: [&str; 5] = [
    "DOCKER_HOST",
    "CONTAINER_HOST",
    "CONTAINERD_ADDRESS",
    "CONTAINER_RUNTIME_ENDPOINT",
    "BUILDKIT_HOST",
];

/// Where an engine's socket is, or will be once the engine starts.
fn engine_paths(callers_home: Option<&Path>) -> Vec<PathBuf> {
    let runtime = paths::from_variable("XDG_RUNTIME_DIR").and_then(paths::real);
    let runs = [Some(Path::new("/run")), runtime.as_deref()].into_iter().flatten();
    let mut all: Vec<_> = runs.flat_map(|run| IN_RUN.map(|path| run.join(path))).collect();
    all.extend(callers_home.into_iter().flat_map(|home| IN_HOME.map(|path| home.join(path))));
    for address in VARIABLES.into_iter().filter_map(env::var_os) {
        let path = address.as_bytes().strip_prefix(b"unix://").unwrap_or(address.as_bytes());
        all.extend(path.starts_with(b"/").then(|| paths::real_or_future(as_path(path))));
    }
    all
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn has_engines_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    ENGINES.iter().any(|engine| name.starts_with(engine.as_bytes()))
}

/// Refuses to grant a socket that is an engine's under any of its names.
pub fn refuse_engine(socket: &Followed, callers_home: Option<&Path>) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let own = identity(&socket.real);
    let mut engines = engine_paths(callers_home);
    engines.extend(bound()?.into_iter().filter(|path| has_engines_name(path)));
    if socket
        .links
        .iter()
        .chain([&socket.real])
        .any(|path| has_engines_name(path) && !path.is_dir())
        || engines.iter().any(|engine| identity(engine) == own)
    {
        return Err(refusal(&socket.real, "it is a container engine's socket"));
    }
    Ok(())
}

/// Covers the sockets in granted folders. Where the kernel refuses them itself, this still keeps
/// an engine's usual folders out of sight.
pub fn guard(view: &mut View, callers_home: Option<&Path>, by_kernel: bool) -> Result<()> {
    let engines = engine_paths(callers_home);
    for (socket, folder) in engines.iter().filter_map(|path| Some((path, path.parent()?))) {
        // An engine makes its socket anew at each start, so only a cover on the folder lasts.
        if view.shown().iter().any(|it| it.source == folder) {
            let reason = format!("a container engine's socket belongs at {}", shown(socket));
            return Err(refusal(folder, &(reason + "; grant the paths in it one at a time")));
        }
        if !view.places(folder).is_empty() && paths::real(folder).is_some_and(|it| it == folder) {
            view.protect(folder, &Cover::EmptyFolder);
        }
    }
    if by_kernel {
        return Ok(());
    }
    for socket in candidates(view, &engines)?.iter().filter_map(paths::real) {
        let granted = view.shown().iter().any(|it| it.source == socket);
        match fs::symlink_metadata(&socket) {
            Ok(found) if found.file_type().is_socket() && !granted => view.mask(&socket, &found),
            _ => {}
        }
    }
    Ok(())
}

/// Paths that may be sockets in granted folders, found without a walk of each where possible.
fn candidates(view: &View, engines: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let asked = view.shown().iter().filter(|it| it.asked && is_folder(&it.source));
    let folders: Vec<_> = asked.map(|it| &*it.source).collect();
    if folders.is_empty() {
        return Ok(Vec::new());
    }
    let mut found = bound()?;
    // A relative name, or a second link, says nothing about where the socket is.
    let linked = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.nlink() > 1);
    let mut named = found.iter().filter(|path| has_engines_name(path)).chain(engines);
    let astray = named.any(|path| path.is_relative() || linked(path));
    for folder in &folders {
        if astray {
            found.extend(Walk::find(folder, |entry| entry.kind.is_socket()));
        } else {
            let top = paths::list(folder).unwrap_or_default().into_iter();
            found.extend(top.filter(|it| it.kind.is_socket()).map(|it| folder.join(it.name)));
        }
    }
    // A container gets its host's engine as a mount, from another network namespace.
    let mounts = paths::read_table("/proc/self/mountinfo").step("list the host's mounts")?;
    let points = lines(&mounts).filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    let points = points.map(|point| String::from_utf8_lossy(point).replace(r"\040", " ").into());
    found.extend(points.filter(|at: &PathBuf| folders.iter().any(|it| at.starts_with(it))));
    Ok(found)
}

/// The paths that sockets in our network namespace were bound to.
fn bound() -> Result<Vec<PathBuf>> {
    fn path(line: &[u8]) -> Option<&[u8]> {
        let after_field = |rest: &'_ [u8]| rest.iter().position(|byte| *byte == b' ');
        (0..7).try_fold(line, |rest, _| Some(rest[after_field(rest)?..].trim_ascii_start()))
    }
    let table = paths::read_table("/proc/self/net/unix").step("list the host's Unix sockets")?;
    let named = lines(&table).skip(1).filter_map(path).filter(|path| !path.starts_with(b"@"));
    let mut paths: Vec<_> = named.map(|path| as_path(path).to_owned()).collect();
    paths.sort();
    paths.dedup();
    Ok(paths)
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n')
}
