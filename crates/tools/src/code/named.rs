//! Contexts that outlast the command that started them. A keeper process holds each, and listens
//! on a socket in Bulkhead's private folder.

use std::fs::{self, File};
use std::io::{BufReader, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, thread};

use bulkhead_plan::{Plan, check_name};
use bulkhead_runtime::{Home, Options, own};
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::nested::{self, Ask};
use super::relay::Shared;
use super::{About, Context, Interpreter, Interrupter};
use crate::error::{Error, Result, Step, refused, shown};
use crate::wire::{self, Reply};

pub(crate) const ROLE: &str = "--keep-context";
/// The socket's folder names the version of what is spoken on it.
const FOLDER: &str = "contexts/1";
/// A context that nobody has called for this long ends.
const IDLE: Timespec = Timespec { tv_sec: 3600, tv_nsec: 0 };

/// Where a context comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a process has one, and its variants are public")]
pub enum Origin {
    /// A sandbox that this host starts.
    Here(Box<Plan>, Interpreter),
    /// A sibling of the sandbox that this process is in.
    Nested(Ask),
}

impl Origin {
    /// Starts it, for this process alone.
    pub fn start(&self) -> Result<Context> {
        match self {
            Self::Here(plan, interpreter) => Context::start(plan, interpreter, &Options::default()),
            Self::Nested(ask) => nested::start(ask),
        }
    }

    /// What a named context that was started from it has in [`About::origin`].
    pub fn hash(&self) -> String {
        HEXLOWER.encode(digest(&SHA256, &serde_json::to_vec(self).unwrap_or_default()).as_ref())
    }
}

/// The named contexts of one user.
pub struct Contexts(File);

impl Contexts {
    /// Those in `home`.
    pub fn at(home: &Home) -> Result<Self> {
        home.create(FOLDER).and_then(File::open).map(Self).step_on("use", home.path().join(FOLDER))
    }

    /// A socket's address is too short for a path that may be of any depth.
    fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    /// Connects to one. Dropping the result leaves it running.
    pub fn open(&self, name: &str) -> Result<Option<Context>> {
        check_name(name).or_else(|rule| refused(format!("`{}` {rule}", shown(name))))?;
        let gone = |error: &io::Error| {
            use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
            matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof)
        };
        match UnixStream::connect(self.socket(name))
            .step("reach the context")
            .and_then(Context::join)
        {
            Err(Error::Io(_, cause)) if gone(&cause) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Connects to one, which is first started from `origin` if there is none. Says which it was.
    pub fn open_or_start(&self, name: &str, origin: &Origin) -> Result<(Context, bool)> {
        // The lock keeps two callers from both starting one.
        self.0.lock().step("lock the contexts")?;
        let opened = self.open(name).and_then(|found| match found {
            Some(context) => Ok((context, false)),
            None => Ok((self.start(name, origin)?, true)),
        });
        _ = self.0.unlock();
        opened
    }

    fn start(&self, name: &str, origin: &Origin) -> Result<Context> {
        let socket = self.socket(name);
        _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket).step("listen for the context's callers")?;
        let (ours, theirs) = UnixStream::pair().step("make a socket")?;
        let mut keeper = Command::new(own::binary(&Default::default())?);
        keeper.args([ROLE, name]).stderr(Stdio::null());
        keeper.stdin(OwnedFd::from(theirs)).stdout(OwnedFd::from(listener));
        keeper.status().step("start the context's keeper")?;
        drop(keeper);
        wire::send(&ours, origin).step("instruct the context's keeper")?;
        Context::join(ours).inspect_err(|_| _ = fs::remove_file(&socket))
    }

    /// Those that are running, by name.
    pub fn list(&self) -> Result<Vec<(String, About)>> {
        let entries = fs::read_dir(self.socket("")).step("list the contexts")?;
        let mut names: Vec<_> =
            entries.flatten().filter_map(|it| it.file_name().into_string().ok()).collect();
        names.sort();
        let described =
            |name: String| Some((name.clone(), self.open(&name).ok()??.about().clone()));
        Ok(names.into_iter().filter_map(described).collect())
    }
}

/// The keeper. Its standard input is its first caller, and its standard output the listener.
pub(crate) fn main() -> ExitCode {
    let kept = bulkhead_sys::fork::detach().map_err(io::Error::from).and_then(|()| {
        let first = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let listener = UnixListener::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut caller = BufReader::new(&first);
        let origin: Origin = wire::receive(&mut caller)?;
        match origin.start() {
            Ok(context) => keep(&Shared::new(context, Some(origin.hash())), caller, &listener),
            Err(error) => wire::send(&first, &Reply::Failed(error.to_string())),
        }
    });
    ExitCode::from(u8::from(kept.is_err()))
}

fn keep(shared: &Shared, first: BufReader<&UnixStream>, listener: &UnixListener) -> io::Result<()> {
    std::env::set_current_dir("/")?;
    let ended = AtomicBool::new(false);
    // Once its callers are turned away, the name is free for another keeper.
    let end = || {
        if !ended.swap(true, Ordering::SeqCst) {
            let contexts = Home::find().and_then(|home| Contexts::at(&home).ok());
            let name = std::env::args().nth(2);
            _ = contexts.zip(name).map(|(contexts, name)| fs::remove_file(contexts.socket(&name)));
            _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    };
    let serve = |caller: BufReader<&UnixStream>| shared.serve(caller, Interrupter::interrupt, end);
    thread::scope(|scope| {
        let mut callers = vec![thread::Builder::new().spawn_scoped(scope, || serve(first))?];
        while !ended.load(Ordering::SeqCst) {
            let called = poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&IDLE)) != Ok(0);
            callers.retain(|caller| !caller.is_finished());
            if !called && callers.is_empty() {
                end();
            } else if called && let Ok((stream, _)) = listener.accept() {
                let caller = move || serve(BufReader::new(&stream));
                callers.extend(thread::Builder::new().spawn_scoped(scope, caller));
            }
        }
        _ = shared.context().shut();
        Ok(())
    })
}
