//! What a sandbox's filesystem holds, as an ordered list of typed steps.
//!
//! Init adds `/dev` and `/proc`, and nothing else that is not listed here.

use std::path::PathBuf;

use bulkhead_plan::Access;
use serde::{Deserialize, Serialize};

/// The sandbox's name for itself.
pub const HOSTNAME: &str = "sandbox";

/// A filesystem to build. Every path is absolute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    /// What gives the sandbox a kernel of its own.
    pub monitor: Option<crate::monitor::Monitor>,
    /// The size of the one tmpfs behind the root and every [`Cover::Scratch`].
    pub scratch_bytes: u64,
    /// The read-only root, parents first.
    pub root: Vec<Placed<Node>>,
    /// What is mounted on it, in order.
    pub covers: Vec<Placed<Cover>>,
    /// What is behind each [`Cover::Own`] and [`Cover::Review`].
    pub storage: Option<Storage>,
    /// Whether disk use is watched from outside, so that space must not be claimed in an instant.
    pub metered: bool,
    /// For a [build](crate::Shell::for_build): a writable folder that becomes the root, with
    /// `/dev`, `/proc` and `/sys` from the usual one.
    pub build_root: Option<Grant>,
    /// For the `process` tier: what takes the place of all the above.
    pub bare: Option<Bare>,
}

/// Rights on the host's own paths, for a sandbox that has no mounts. No path holds a link.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bare {
    /// Folders that can be listed, with all beneath them.
    pub listed: Vec<HostPath>,
    /// Files and folders that can be read and executed.
    pub readable: Vec<HostPath>,
    /// Files and folders that can also be changed.
    pub writable: Vec<HostPath>,
    /// Devices.
    pub devices: Vec<HostPath>,
    /// Unix sockets.
    pub sockets: Vec<HostPath>,
}

/// A path on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostPath(#[serde(with = "any_path")] pub PathBuf);

impl Bare {
    /// Whether a real path is in a writable folder.
    pub fn is_writable(&self, real: &std::path::Path) -> bool {
        self.writable.iter().any(|top| real.starts_with(&top.0))
    }
}

/// Stacks of layers. A layer is a folder that holds `files`, and `work` for the kernel's use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Storage {
    /// The folder that the layers are in. Only the named ones are shown.
    pub folder: Grant,
    /// The sandbox's own files, from the writable layer down.
    pub own: Vec<String>,
    /// Its changes to the workspace, likewise.
    pub project: Vec<String>,
}

impl Storage {
    /// Two stacks of the layers in `folder`. One that no cover uses is empty.
    pub fn new(folder: impl Into<PathBuf>, own: Vec<String>, project: Vec<String>) -> Self {
        Self { folder: Grant::new(folder, Access::ReadWrite), own, project }
    }

    pub(crate) fn has_overlay(&self) -> bool {
        self.own.len() > 1 || !self.project.is_empty()
    }
}

/// Something, and where it goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placed<T> {
    /// The path inside.
    #[serde(with = "any_path")]
    pub at: PathBuf,
    /// What is there.
    pub what: T,
}

/// One entry of the read-only root.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Node {
    /// An empty folder.
    Folder,
    /// A file with these contents.
    File(Vec<u8>),
    /// A symbolic link to this.
    Link(#[serde(with = "any_path")] PathBuf),
    /// A folder of the host's, as an unprivileged user sees it.
    HostFolder(#[serde(with = "any_path")] PathBuf),
    /// A file of the host's, likewise.
    HostFile(#[serde(with = "any_path")] PathBuf),
    /// A device of the host's, which can be written to and controlled. It goes under `/dev`.
    Device(#[serde(with = "any_path")] PathBuf),
}

/// One mount on top of the root.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cover {
    /// An empty, writable folder with this mode.
    Scratch(u32),
    /// An empty, writable folder with a tmpfs of its own, of this size.
    Capped(u64),
    /// Something of the host's.
    Grant(Grant),
    /// A read-only grant under a private writable layer.
    Cache(Grant),
    /// A read-only grant, which shows wherever the folder that is already there has nothing.
    Beneath(Grant),
    /// What is already there, but it cannot be renamed or removed.
    Pin,
    /// What is already there, read-only.
    Freeze,
    /// A read-only empty folder, over a folder.
    EmptyFolder,
    /// A read-only file, over anything but a folder.
    StandIn {
        /// What it starts with.
        contents: Vec<u8>,
        /// Its length, which zeroes make up.
        length: u64,
        /// Its permission bits.
        mode: u32,
    },
    /// The folder of this name in the sandbox's own stack, which starts with this mode.
    Own(String, u32),
    /// A read-only grant under the project's stack.
    Review(Grant),
}

/// A host file, folder or socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// Its path, with no symbolic link in it. One that appears there later is refused.
    #[serde(with = "any_path")]
    pub source: PathBuf,
    /// Whether it can be changed.
    pub access: Access,
    /// For a root caller: whether the sandbox acts as its owner, or as a stranger.
    pub as_owner: bool,
}

impl Grant {
    /// A grant in which the sandbox has the rights of the source's owner.
    pub fn new(source: impl Into<PathBuf>, access: Access) -> Self {
        Self { source: source.into(), access, as_owner: true }
    }
}

impl Layout {
    /// Adds to the read-only root.
    pub fn add(&mut self, at: impl Into<PathBuf>, what: Node) {
        self.root.push(Placed { at: at.into(), what });
    }

    /// Mounts on top of all that came before.
    pub fn cover(&mut self, at: impl Into<PathBuf>, what: Cover) {
        self.covers.push(Placed { at: at.into(), what });
    }

    pub(crate) fn grants(&self) -> impl Iterator<Item = &Grant> {
        let covers = self.covers.iter().filter_map(|cover| match &cover.what {
            Cover::Grant(grant)
            | Cover::Cache(grant)
            | Cover::Review(grant)
            | Cover::Beneath(grant) => Some(grant),
            _ => None,
        });
        self.build_root.iter().chain(self.storage.iter().map(|it| &it.folder)).chain(covers)
    }
}

/// Serde's own form for paths refuses those that are not UTF-8.
mod any_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(PathBuf::from)
    }
}
