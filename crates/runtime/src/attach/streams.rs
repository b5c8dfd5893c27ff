//! Chooses what stands in for each of the caller's three streams, and moves them all along.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bulkhead_jail::{Job, Stream};
use rustix::fs::{FileType, Mode, OFlags, fchmod, fcntl_getfl, fstat, makedev};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::termios::isatty;

use super::input::Input;
use super::output::Output;
use super::terminal::Terminal;
use super::{Link, Wait};
use crate::error::{Result, Step};

/// One of the caller's streams.
#[derive(Clone, Copy)]
pub struct Outer<'a> {
    pub fd: BorrowedFd<'a>,
    pub kind: Kind,
    /// Equal for two descriptors of one file or terminal.
    identity: (u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Pipe,
    Socket,
    Terminal,
    Device,
}

impl<'a> Outer<'a> {
    /// `None` for a stream that carries nothing: `/dev/null`, a folder, or a closed descriptor.
    fn of(fd: BorrowedFd<'a>) -> Option<Self> {
        let stat = fstat(fd).ok()?;
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile | FileType::BlockDevice => Kind::File,
            FileType::Fifo => Kind::Pipe,
            FileType::Socket => Kind::Socket,
            FileType::CharacterDevice if stat.st_rdev == makedev(1, 3) => return None,
            FileType::CharacterDevice if isatty(fd) => Kind::Terminal,
            FileType::CharacterDevice => Kind::Device,
            _ => return None,
        };
        Some(Self { fd, kind, identity: (stat.st_dev, stat.st_ino) })
    }
}

pub struct Streams<'a> {
    input: Option<Input<'a>>,
    outputs: Vec<Output<'a>>,
    pub terminal: Option<Terminal<'a>>,
}

impl<'a> Streams<'a> {
    /// Sets the job's streams, and returns the descriptors that go with it.
    pub fn open(
        link: &mut dyn Link,
        outer: [Option<BorrowedFd<'a>>; 3],
        job: &mut Job,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let outer = outer.map(|fd| Outer::of(fd?));
        let terminal = outer.iter().flatten().find(|it| it.kind == Kind::Terminal);
        let on_terminal = outer.map(|it| it.filter(|it| terminal.is_some_and(|one| same(it, one))));
        let mut streams = Self { input: None, outputs: Vec::new(), terminal: None };
        let mut fds = Vec::new();
        if terminal.is_some() {
            let [master, slave] = link.open_terminal()?;
            let piped = outer[1].is_some_and(|it| matches!(it.kind, Kind::Pipe | Kind::Socket));
            let terminal = Terminal::new(on_terminal, piped, master, &slave);
            let terminal = streams.terminal.insert(terminal.step("set up the terminal")?);
            job.foreground = terminal.follow_foreground();
            describe_terminal(job);
            fds.push(slave);
        }
        for (number, stream) in outer.iter().enumerate() {
            job.stdio[number] = match stream {
                None => Stream::Null,
                Some(_) if on_terminal[number].is_some() => Stream::Terminal,
                Some(stream) => {
                    // One pipe for both keeps the order of what the command writes.
                    let shared = number == 2 && outer[1].is_some_and(|it| same(&it, stream));
                    let end = match fds.last().filter(|_| shared) {
                        Some(end) => end.try_clone(),
                        None => streams.add_pipe(number, *stream),
                    };
                    fds.push(end.step("make a pipe")?);
                    Stream::Pipe
                }
            };
        }
        Ok((streams, fds))
    }

    /// Returns the command's end.
    fn add_pipe(&mut self, number: usize, outer: Outer<'a>) -> io::Result<OwnedFd> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // The command may be another user on the host, and must be able to open `/dev/stdout`.
        fchmod(&reader, Mode::from_raw_mode(0o666))?;
        if number > 0 {
            self.outputs.push(Output::new(reader, outer)?);
            return Ok(writer);
        }
        // `nohup` leaves a standard input that cannot be read.
        if fcntl_getfl(outer.fd)? & OFlags::RWMODE != OFlags::WRONLY {
            self.input = Some(Input::new(outer, writer, reader.try_clone()?)?);
        }
        Ok(reader)
    }

    pub fn waits(&self) -> impl Iterator<Item = Wait<'_>> {
        let terminal = self.terminal.as_ref().map_or([None, None], Terminal::waits);
        let input = self.input.as_ref().and_then(Input::wait);
        [input].into_iter().chain(terminal).chain(self.outputs.iter().flat_map(Output::waits))
    }

    /// `ready` answers [`Streams::waits`]. Returns whether the job has gained the keyboard.
    pub fn advance(&mut self, ready: &[bool]) -> bool {
        let [input, keys, screen, ref outputs @ ..] = *ready else { return false };
        if let Some(pump) = self.input.as_mut().filter(|_| input) {
            pump.advance();
        }
        for (pump, ready) in self.outputs.iter_mut().zip(outputs.chunks(2)) {
            pump.advance([ready[0], ready[1]]);
        }
        self.terminal.as_mut().is_some_and(|terminal| terminal.advance(keys, screen))
    }

    pub fn lingering(&self) -> Vec<OwnedFd> {
        self.outputs.iter().filter_map(Output::lingering).collect()
    }

    /// The command has ended: nothing more goes in, and only what it has written comes out.
    pub fn close(&mut self) {
        self.input = None;
        self.outputs.iter_mut().for_each(Output::close);
        self.terminal.iter_mut().for_each(Terminal::close);
    }

    /// The command's own writes succeeded, so it cannot know of a full disk.
    pub fn check(&self) -> Result<()> {
        let failure = self.outputs.iter().find_map(|output| output.failure);
        failure.map_or(Ok(()), Err).step("pass on the command's output")
    }

    /// After [`Streams::close`], whether all output is delivered.
    pub fn flush(&mut self) -> bool {
        self.terminal.as_mut().is_none_or(Terminal::flush)
            & self.outputs.iter().all(Output::is_done)
    }
}

fn same(one: &Outer<'_>, other: &Outer<'_>) -> bool {
    one.identity == other.identity
}

/// Tells the job what kind of terminal the caller has, unless the plan says otherwise.
fn describe_terminal(job: &mut Job) {
    for name in ["TERM", "COLORTERM"] {
        let prefix = format!("{name}=");
        if !job.envp.iter().any(|entry| entry.as_bytes().starts_with(prefix.as_bytes())) {
            let value = std::env::var(name).ok();
            job.envp.extend(value.and_then(|value| std::ffi::CString::new(prefix + &value).ok()));
        }
    }
}
