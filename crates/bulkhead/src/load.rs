//! Finds and reads the policy file, and makes a plan of it and the flags.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bulkhead_plan::Plan;
use bulkhead_policy::{Caller, Flags, PolicyFile, Resolved};
use rustix::fs::{Mode, OFlags};

use crate::error::Error;
use crate::flags::PlanFlags;
use crate::output::{shell_word, shown};
use crate::trust::{self, Standing};

/// The name of a project's policy.
pub const FILE_NAME: &str = "bulkhead.toml";

/// The plan to enforce. A project's policy that is not trusted is an error.
pub fn plan(flags: &PlanFlags) -> Result<Plan, Error> {
    trusted(flags).map(|resolved| resolved.plan)
}

/// The same, with where its variables came from.
pub fn trusted(flags: &PlanFlags) -> Result<Resolved, Error> {
    let request = Request::new(flags)?;
    // Trust is settled first, so that the parser never sees an untrusted file during a run.
    if let Some(source) = &request.source
        && let Some(advice) = source.advice(source.standing()?, &request.cwd)
    {
        return Err(Error::new(advice));
    }
    request.resolve()
}

/// Everything that a plan is made from, with trust not yet checked.
pub struct Request {
    pub cwd: PathBuf,
    pub source: Option<Source>,
    flags: Flags,
}

impl Request {
    pub fn new(given: &PlanFlags) -> Result<Self, Error> {
        let cwd = cwd()?;
        let mut flags = given.settings()?;
        let source = match (&given.policy, given.value("workspace")) {
            (Some(path), _) => Some(Source::named(path)?),
            _ if given.no_policy => None,
            (None, None) => Source::nearest(&cwd)?,
            (None, Some(written)) => {
                let folder = real_workspace(written.as_ref(), &cwd)?;
                let source = Source::nearest(&folder)?;
                // The file's globs are relative to its real folder, so the two must compare.
                if source.is_some() {
                    flags.push("workspace", folder)?;
                }
                source
            }
        };
        Ok(Self { cwd, source, flags })
    }

    pub fn resolve(&self) -> Result<Resolved, Error> {
        let file = self.source.as_ref().map(|source| source.parse(&self.cwd)).transpose()?;
        resolve(file.as_ref(), &self.flags, &self.cwd)
    }
}

pub fn resolve(file: Option<&PolicyFile>, flags: &Flags, cwd: &Path) -> Result<Resolved, Error> {
    Ok(bulkhead_policy::resolve(file, flags, &Caller::new(cwd, &|name| env::var_os(name)))?)
}

pub fn cwd() -> Result<PathBuf, Error> {
    env::current_dir().map_err(|cause| Error::io("find", Path::new("the current folder"), cause))
}

/// Where `--workspace` leads, with `~` expanded as the policy crate does it.
fn real_workspace(written: &Path, cwd: &Path) -> Result<PathBuf, Error> {
    let mut alone = Flags::default();
    alone.push("workspace", written)?;
    let workspace = resolve(None, &alone, cwd)?.plan.workspace;
    let path = workspace.as_ref().map_or(cwd, |workspace| &workspace.path);
    fs::canonicalize(path).map_err(|cause| Error::io("use the workspace", path, cause))
}

/// A policy's bytes, read once, so that those that are hashed are those that are parsed.
pub struct Source {
    /// See [`identity`]. For a pipe, the path as it was typed.
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Found in the project.
    Project,
    /// A file that `--policy` named.
    Named,
    /// A pipe or a descriptor that `--policy` named. It has no folder.
    Stream,
}

impl Source {
    /// The policy that governs `folder`, if it has one.
    pub fn nearest(folder: &Path) -> Result<Option<Self>, Error> {
        find(folder)?.map(Self::of_project).transpose()
    }

    /// Reads a file that a stranger may have planted. `path` is its [`identity`].
    pub fn of_project(path: PathBuf) -> Result<Self, Error> {
        let bytes = read_regular(&path).map_err(|cause| Error::io("read", &path, cause))?;
        Ok(Self { path, bytes, kind: Kind::Project })
    }

    fn named(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::io("read the policy", path, cause);
        let file = File::open(path).map_err(failed)?;
        let regular = file.metadata().map_err(failed)?.is_file();
        let bytes = read_bounded(file).map_err(failed)?;
        let real = identity(path)?;
        let descriptor = real.starts_with("/proc") || real.parent() == Some(Path::new("/dev"));
        Ok(if regular && !descriptor {
            Self { path: real, bytes, kind: Kind::Named }
        } else {
            Self { path: path.to_owned(), bytes, kind: Kind::Stream }
        })
    }

    pub fn standing(&self) -> Result<Standing, Error> {
        match self.kind {
            Kind::Project => trust::standing(&self.path, &self.bytes),
            Kind::Named | Kind::Stream => Ok(Standing::Named),
        }
    }

    /// Why the file cannot be used yet, and what to do. `None` when it can.
    pub fn advice(&self, standing: Standing, cwd: &Path) -> Option<String> {
        let state = match standing {
            Standing::Named | Standing::Trusted => return None,
            Standing::Untrusted => "is not trusted yet",
            Standing::Changed => "has changed since it was trusted",
        };
        let (show, trust) = if find(cwd).is_ok_and(|found| found.as_ref() == Some(&self.path)) {
            (String::new(), String::new())
        } else {
            let folder = self.path.parent().unwrap_or(&self.path);
            (format!(" --workspace {}", shell_word(folder)), format!(" {}", shell_word(&self.path)))
        };
        Some(format!(
            "{} {state}, and a policy can grant access to your files and network\n  \
             review it:  bulkhead policy show{show}\n  \
             accept it:  bulkhead trust{trust}\n  \
             or add --no-policy to go without it",
            shown(&self.path)
        ))
    }

    pub fn parse(&self, cwd: &Path) -> Result<PolicyFile, Error> {
        let name = self.path.strip_prefix(cwd).unwrap_or(&self.path).to_string_lossy();
        let file = PolicyFile::parse(&name, &self.bytes)?;
        let folder = self.path.parent().unwrap_or(cwd);
        let file = match self.kind {
            Kind::Project => file.of_project(folder),
            Kind::Named => file.in_folder(folder),
            Kind::Stream => file,
        };
        // A link or a redirection leads to the file that must be kept from the sandbox.
        Ok(match fs::canonicalize(&self.path) {
            Ok(real) if real.is_file() => file.stored_at(real),
            Err(cause) if self.kind != Kind::Stream => Err(Error::io("find", &self.path, cause))?,
            _ => file,
        })
    }
}

/// The real path of a file's folder, and the file's own name. A last link is not followed: a
/// project could otherwise borrow another's trust by linking to its policy.
pub fn identity(path: &Path) -> Result<PathBuf, Error> {
    let name = path.file_name().ok_or_else(|| Error::new(format!("{} is no file", shown(path))))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = fs::canonicalize(folder.unwrap_or(Path::new(".")));
    Ok(folder.map_err(|cause| Error::io("find", path, cause))?.join(name))
}

/// The policy in `folder`, else the nearest one above it in the same git checkout.
pub fn find(folder: &Path) -> Result<Option<PathBuf>, Error> {
    // A dangling link counts, and only absence is "no": a policy must not be lost silently.
    let policy_in = |folder: &Path| {
        let path = folder.join(FILE_NAME);
        match fs::symlink_metadata(&path) {
            Ok(_) => Ok(Some(path)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::new(format!(
                "cannot look for {}: {cause}; --no-policy skips it",
                shown(&path)
            ))),
        }
    };
    if let Some(own) = policy_in(folder)? {
        return Ok(Some(own));
    }
    let levels = folder.ancestors().position(|up| up.join(".git").symlink_metadata().is_ok());
    let above = folder.ancestors().skip(1).take(levels.unwrap_or(0));
    above.map(policy_in).find_map(Result::transpose).transpose()
}

/// Reads a regular file, up to one byte more than a policy may have.
pub fn read_regular(path: &Path) -> io::Result<Vec<u8>> {
    let irregular = || io::Error::other("it is not a regular file");
    // Opening a device can have effects, so the type is checked first. It is checked again on
    // the descriptor, and the open does not block, in case a FIFO is swapped in between.
    if !fs::metadata(path)?.is_file() {
        return Err(irregular());
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(irregular());
    }
    read_bounded(file)
}

fn read_bounded(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    file.take(PolicyFile::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
