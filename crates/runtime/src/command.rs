//! What to run in a sandbox.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_jail::Job;

use crate::error::{Error, Result};

/// A program, its arguments, and where its input and output go.
#[derive(Debug)]
pub struct Command {
    pub(crate) argv: Vec<OsString>,
    pub(crate) env: BTreeMap<String, OsString>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
    stdio: [Stdio; 3],
    pub(crate) stands_in: bool,
    last: bool,
}

/// The outer end of a command's input or output. The descriptor itself never enters the sandbox:
/// the command gets a pipe or a terminal of its own, which is relayed.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Stdio {
    /// This process's own.
    #[default]
    Inherit,
    /// Nothing.
    Null,
    /// A file, pipe, socket or terminal.
    Fd(OwnedFd),
}

impl<T: Into<OwnedFd>> From<T> for Stdio {
    fn from(fd: T) -> Self {
        Self::Fd(fd.into())
    }
}

impl Command {
    /// A program, which is looked up in the sandbox's `PATH`, and its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        let (env, folder, timeout, stdio) = Default::default();
        Self { argv, env, folder, timeout, stdio, stands_in: false, last: false }
    }

    /// Sets a variable for this command alone.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets its working directory. A relative one starts at the sandbox's.
    #[must_use]
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Kills it after this long, with all that it has started. The sandbox goes on.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Exempts it from the time limit that a long-lived sandbox gives each command.
    #[must_use]
    pub fn untimed(self) -> Self {
        self.timeout(Duration::MAX)
    }

    /// Sets its standard input.
    #[must_use]
    pub fn stdin(self, from: impl Into<Stdio>) -> Self {
        self.stream(0, from.into())
    }

    /// Sets its standard output.
    #[must_use]
    pub fn stdout(self, to: impl Into<Stdio>) -> Self {
        self.stream(1, to.into())
    }

    /// Sets its standard error.
    #[must_use]
    pub fn stderr(self, to: impl Into<Stdio>) -> Self {
        self.stream(2, to.into())
    }

    fn stream(mut self, number: usize, stdio: Stdio) -> Self {
        self.stdio[number] = stdio;
        self
    }

    /// Makes this process stand in for the command while it runs: the signals that it gets are
    /// passed on, and it stops when the command does. Its other threads must block those signals.
    #[must_use]
    pub fn stand_in(self) -> Self {
        Self { stands_in: true, ..self }
    }

    /// Ends the sandbox, with all else that runs in it, as soon as this command ends.
    #[must_use]
    pub fn last(self) -> Self {
        Self { last: true, ..self }
    }

    pub(crate) fn outer(&self) -> [Option<BorrowedFd<'_>>; 3] {
        let own = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        [0, 1, 2].map(|number| match &self.stdio[number] {
            Stdio::Inherit => Some(own[number]),
            Stdio::Null => None,
            Stdio::Fd(fd) => Some(fd.as_fd()),
        })
    }

    /// The request for init, on top of the sandbox's variables and working directory.
    pub(crate) fn job(
        &self,
        id: u32,
        env: &BTreeMap<String, OsString>,
        home: &Path,
    ) -> Result<Job> {
        let folder = self.folder.as_ref().map_or_else(|| home.into(), |own| home.join(own));
        let mut all = BTreeMap::from([("PWD", folder.as_os_str())]);
        all.extend(env.iter().chain(&self.env).map(|(name, value)| (&**name, &**value)));
        let entry = |(name, value): (&str, &OsStr)| c_string(&[name.as_ref(), "=".as_ref(), value]);

        let mut job = Job::default();
        job.id = id;
        job.argv = self.argv.iter().map(|word| c_string(&[word])).collect::<Result<_>>()?;
        job.envp = all.into_iter().map(entry).collect::<Result<_>>()?;
        job.folder = c_string(&[folder.as_ref()])?;
        (job.last, job.timeout) = (self.last, self.timeout);
        Ok(job)
    }
}

fn c_string(parts: &[&OsStr]) -> Result<CString> {
    let bytes: Vec<_> = parts.iter().flat_map(|part| part.as_bytes()).copied().collect();
    CString::new(bytes)
        .map_err(|_| Error::Refused("an argument, variable or folder holds a NUL byte".into()))
}
