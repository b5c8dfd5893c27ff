//! The processes in a `/proc`.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_sys::process::{has_children, kill_namespace, tick_rate_and_page_size};
use rustix::fs::{CWD, Dir, Mode, OFlags, open, openat};
use rustix::process::{Pid, Signal, getpid, kill_process};

/// How long killed processes may take to go. One that waits for a disk can take longer.
const PATIENCE: Duration = Duration::from_secs(5);

/// One process, as its `stat` file has it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Process {
    /// Its number.
    pub pid: Pid,
    /// Its parent's.
    pub parent: Option<Pid>,
    /// Its process group's.
    pub group: Option<Pid>,
    /// Whether it has ended, and only waits to be reaped.
    pub dead: bool,
    /// Whether a signal has stopped it.
    pub stopped: bool,
    /// User and system time: its own, and that of the children that it has reaped.
    pub cpu: Duration,
    /// Its resident size.
    pub resident_bytes: u64,
    /// When it started, in ticks since boot.
    pub started: u64,
}

impl Process {
    pub(crate) fn on_host(pid: Pid) -> Option<Self> {
        Self::read(CWD, &format!("/proc/{}/stat", pid.as_raw_pid()), pid)
    }

    fn read(folder: impl AsFd, path: &str, pid: Pid) -> Option<Self> {
        let mut text = [0; 1024];
        let file = openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let length = rustix::io::read(file, &mut text).ok()?;
        // The name comes first, and may hold anything.
        let rest = text[..length].rsplit(|byte| *byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(rest).ok()?.split_ascii_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let ticks: u64 = (11..15).map(number).sum::<Option<_>>()?;
        let (tick_rate, page_size) = tick_rate_and_page_size();
        let state = *fields.first()?;
        Some(Self {
            pid,
            parent: Pid::from_raw(number(1)?.try_into().ok()?),
            group: Pid::from_raw(number(2)?.try_into().ok()?),
            // A first thread that has exited shows as a zombie while the others run on.
            dead: matches!(state, "Z" | "X") && number(17)? <= 1,
            stopped: matches!(state, "T" | "t"),
            cpu: Duration::from_millis(ticks * 1000 / tick_rate),
            resident_bytes: number(21)? * page_size,
            started: number(19)?,
        })
    }
}

/// The numbers of the processes in `proc`.
pub fn numbers(proc: impl AsFd) -> Vec<Pid> {
    let entries = Dir::read_from(proc).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            Pid::from_raw(entry.file_name().to_str().ok()?.parse::<u32>().ok()? as i32)
        })
        .collect()
}

/// The processes in `proc`, but for those that end meanwhile.
pub fn list(proc: impl AsFd) -> Vec<Process> {
    let read = |pid: Pid| Process::read(&proc, &format!("{}/stat", pid.as_raw_pid()), pid);
    numbers(&proc).into_iter().filter_map(read).collect()
}

/// The CPU time of a process on the host and of all beneath it.
pub fn cpu_of_family(ancestor: Pid) -> Duration {
    let (mut total, mut unread) = (Duration::ZERO, vec![ancestor]);
    while let Some(pid) = unread.pop() {
        // A parent is read before its children, so one that is reaped meanwhile never counts twice.
        total += Process::on_host(pid).map_or(Duration::ZERO, |it| it.cpu);
        let tasks = std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()));
        for task in tasks.into_iter().flatten().flatten() {
            let children =
                std::fs::read_to_string(task.path().join("children")).unwrap_or_default();
            unread.extend(
                children.split_whitespace().filter_map(|it| Pid::from_raw(it.parse().ok()?)),
            );
        }
    }
    total
}

/// The processes in our own `/proc`.
pub(crate) fn on_host() -> Vec<Process> {
    open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(list).unwrap_or_default()
}

/// For an init, or else a subreaper.
pub(crate) fn kill_own_descendants() {
    match getpid() {
        own if own.is_init() => kill_namespace(),
        own if has_children() => kill_descendants(own),
        _ => {}
    }
}

/// Kills all that descends from `ancestor`, a subreaper that reaps nothing meanwhile, and waits until it has died.
pub(crate) fn kill_descendants(ancestor: Pid) {
    let (start, mut before) = (Instant::now(), BTreeSet::new());
    while start.elapsed() < PATIENCE {
        let all = on_host();
        let (mut family, mut any_alive) = (BTreeSet::from([ancestor.as_raw_pid()]), false);
        loop {
            let known = family.len();
            for process in &all {
                if family.contains(&Pid::as_raw(process.parent))
                    && family.insert(process.pid.as_raw_pid())
                {
                    _ = kill_process(process.pid, Signal::KILL);
                    any_alive |= !process.dead;
                }
            }
            if family.len() == known {
                break;
            }
        }
        // One that forks and exits during a listing is missed by it, but leaves a new zombie.
        if !any_alive && family == before {
            return;
        }
        before = family;
        sleep(Duration::from_micros(500));
    }
}
