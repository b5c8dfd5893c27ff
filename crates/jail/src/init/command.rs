//! Starting and signalling one command.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};

use bulkhead_sys::spawn::Exec;
use rustix::fs::{Access, FileType, Mode, OFlags, access, open, stat};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitStatus, chdir, kill_process, kill_process_group};

use crate::message::{Control, Ending, Job, Stream};

/// Starts the job's command, or says how it ended before it began.
pub(super) fn start(
    job: &Job,
    terminal: Option<&OwnedFd>,
    pipes: &[OwnedFd],
) -> Result<Pid, Ending> {
    let failed = |errno: Errno| Ending::NotExecuted(errno.raw_os_error());
    chdir(&job.folder).map_err(|errno| Ending::NoFolder(errno.raw_os_error()))?;
    let path = find(job)?;

    let null = open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map_err(failed)?;
    let mut pipes = pipes.iter();
    let stdio = job.stdio.map(|stream| match stream {
        Stream::Null => Some(&null),
        Stream::Pipe => pipes.next(),
        Stream::Terminal => terminal,
    });
    let [Some(input), Some(output), Some(error)] = stdio else { return Err(failed(Errno::BADF)) };
    let exec = Exec {
        path: &path,
        argv: &job.argv,
        envp: &job.envp,
        stdio: [input, output, error].map(AsFd::as_fd),
        foreground: terminal.filter(|_| job.foreground).map(AsFd::as_fd),
    };
    match exec.spawn() {
        // A script with no `#!` line, which every shell hands to `sh`.
        Err(Errno::NOEXEC) if is_text(&path) => {
            let argv = [&[c"sh".into(), path.clone()], &job.argv[1..]].concat();
            Exec { path: c"/bin/sh", argv: &argv, ..exec }.spawn().map_err(failed)
        }
        spawned => spawned.map_err(failed),
    }
}

/// The program's file, found as a shell finds it.
fn find(job: &Job) -> Result<CString, Ending> {
    let name = job.argv.first().ok_or(Ending::NotFound)?;
    if name.as_bytes().contains(&b'/') {
        return match stat(name) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Ending::NotFound),
            _ => Ok(name.clone()),
        };
    }
    let search = job.envp.iter().find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="));
    let mut outcome = Ending::NotFound;
    for folder in search.unwrap_or_default().split(|byte| *byte == b':') {
        let folder = if folder.is_empty() { b"." } else { folder };
        let Ok(path) = CString::new([folder, b"/", name.as_bytes()].concat()) else { continue };
        if stat(&path).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_file()) {
            match access(&path, Access::EXEC_OK) {
                Ok(()) => return Ok(path),
                Err(errno) => outcome = Ending::NotExecuted(errno.raw_os_error()),
            }
        }
    }
    Err(outcome)
}

fn is_text(path: &CStr) -> bool {
    let mut head = [0; 128];
    open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| rustix::io::read(file, &mut head))
        .is_ok_and(|length| !head[..length].contains(&0))
}

/// The command may have ended just now, so a failure means nothing.
pub(super) fn control(command: Pid, control: Control) {
    let (number, group) = match control {
        Control::Signal(number) => (number, false),
        Control::SignalGroup(number) => (number, true),
        Control::Resume { .. } => (Signal::CONT.as_raw(), true),
        Control::Kill => (Signal::KILL.as_raw(), true),
    };
    let Some(signal) = Signal::from_named_raw(number) else { return };
    if !group || kill_process_group(command, signal).is_err() {
        _ = kill_process(command, signal);
    }
}

/// How a process ended, if it has.
pub(super) fn ending(status: WaitStatus) -> Option<Ending> {
    let exited = status.exit_status().map(|code| Ending::Exited(code as u8));
    exited.or(status.terminating_signal().map(|signal| Ending::Signal(signal as u8)))
}
