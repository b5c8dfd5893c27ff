//! What a guest can reach.

use std::path::PathBuf;

use bulkhead_plan::Access;

/// What a guest can reach. The default is nothing but clocks and random numbers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Grants {
    /// A program's arguments, starting with its name.
    pub args: Vec<String>,
    /// Its variables.
    pub env: Vec<(String, String)>,
    /// Its folders. Neither `..` nor a link leads out of one.
    pub folders: Vec<Folder>,
    /// The path, among those folders, that relative paths start from.
    pub cwd: Option<String>,
    /// Whether it reads this process's standard input.
    pub stdin: bool,
    /// Whether `wasi:http` and `wasi:sockets` reach **all** that this process can. Host rules are
    /// the gateway's work, so set this only inside a sandbox.
    pub network: bool,
    /// A PEM file of the authorities that `wasi:http` trusts.
    pub authorities: Option<PathBuf>,
    /// Whether file calls run on the guest's own thread. They are then quicker, but the wall time
    /// cannot end one that blocks, as opening a FIFO does. It applies to interpreters alone.
    pub inline_files: bool,
}

/// A host folder that a guest can open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Folder {
    /// Its path in this process.
    pub source: PathBuf,
    /// Its path for the guest.
    pub target: String,
    /// Whether it can be changed.
    pub access: Access,
}

impl Folder {
    /// Shows `source` at `target`.
    pub fn new(source: impl Into<PathBuf>, target: impl Into<String>, access: Access) -> Self {
        Self { source: source.into(), target: target.into(), access }
    }
}
