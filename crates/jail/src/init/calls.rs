//! The system calls that the filter hands to init.
//!
//! An answer fails the call, or lets it go on to the kernel, which then judges it as it would have
//! anyway. Only [`folders`] does a call's work, and with no right that the caller lacks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bulkhead_sys::seccomp::{self, Call, Instruction, Listener, numbers};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::{folders, renames};
use crate::layout::{Layout, Storage};
use crate::message::Setup;
use crate::seccomp::no_listeners;
use crate::seccomp::prefix::{Outcome, Prefix, Test};

/// `fallocate` claims space faster than any watcher could look, so it gets this much in each
/// period. Beyond that it is "not supported", and programs write the bytes instead.
const ALLOCATION: (u64, Duration) = (128 << 20, Duration::from_millis(125));
const PUNCH_HOLE: u64 = 2;
/// The ioctls that do what `fallocate` does.
const RESERVING_IOCTLS: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

/// Installs `filter`, after the rules that the storage and the monitor need. Of the calls that
/// those name, only such as the filter allows ever go on.
pub(super) fn install(filter: &[Instruction], setup: &Setup) -> Result<Option<Listener>> {
    if !needs_answers(setup) {
        return seccomp::install(filter);
    }
    let layout = &setup.layout;
    let program = |heard: bool| {
        let (mut prefix, unsupported) = (Prefix::default(), Outcome::Fail(Errno::OPNOTSUPP));
        if is_layered(layout) && heard {
            numbers::RENAMES.iter().for_each(|call| prefix.add(*call, &[], Outcome::Notify));
        }
        if opens_folders(setup) && heard {
            prefix.add(numbers::OPENAT2, &[], Outcome::Notify);
        }
        if layout.metered {
            prefix.add(numbers::FALLOCATE, &[], if heard { Outcome::Notify } else { unsupported });
            for request in RESERVING_IOCTLS {
                prefix.add(numbers::IOCTL, &[Test::Is(1, u32::MAX, request)], unsupported);
            }
        }
        prefix.before(filter)
    };
    seccomp::install_serving(&program(true), &program(false))
}

/// A process can be under only one listener, and `runsc` wants one of its own since June 2025. So
/// ours goes, unless a call needs it. Where ours or an outer one stays, `runsc` gets the
/// answer of a kernel that has none, and does without. It would panic at the true answer.
pub(super) fn make_way(ours: Option<Listener>, setup: &Setup) -> Result<Option<Listener>> {
    if ours.is_some() && !needs_answers(setup) {
        return Ok(None);
    }
    seccomp::install_unheard(&no_listeners()).map(|()| ours)
}

fn is_layered(layout: &Layout) -> bool {
    layout.storage.as_ref().is_some_and(Storage::has_overlay)
}

fn opens_folders(setup: &Setup) -> bool {
    setup.root_caller && setup.layout.monitor.as_ref().is_some_and(|it| it.nests)
}

fn needs_answers(setup: &Setup) -> bool {
    is_layered(&setup.layout) || setup.layout.metered || opens_folders(setup)
}

pub(super) struct Calls {
    listener: Listener,
    /// Each process that is making a folder movable, and the call that waits for it.
    movers: Vec<(Pid, u64)>,
    /// When the present period began, and what has been allocated in it.
    allocated: (Instant, u64),
}

impl Calls {
    pub fn new(listener: Listener) -> Self {
        Self { listener, movers: Vec::new(), allocated: (Instant::now(), 0) }
    }

    /// Takes one call. Returns whether it was an attempt to trace.
    pub fn answer(&mut self, for_guest: bool) -> bool {
        // Taking and answering fail only if the caller has been killed meanwhile.
        let Ok(call) = self.listener.next() else { return false };
        let verdict = match call.number {
            numbers::FALLOCATE => self.allocate(&call),
            numbers::OPENAT2 => {
                let give = |folder: OwnedFd| self.listener.give(call.id, folder.as_fd(), true);
                if let Err(errno) = folders::open(&call).and_then(give) {
                    _ = self.listener.answer(call.id, Err(errno));
                }
                return false;
            }
            number if numbers::RENAMES.contains(&number) => {
                let is_mover =
                    self.movers.iter().any(|(pid, _)| pid.as_raw_pid() as u32 == call.thread);
                if !is_mover && let Some(mover) = renames::prepare(&call, for_guest) {
                    self.movers.push((mover, call.id));
                    return false;
                }
                Ok(())
            }
            _ => Err(Errno::PERM),
        };
        _ = self.listener.answer(call.id, verdict);
        verdict == Err(Errno::PERM)
    }

    /// Hears of each child that has ended.
    pub fn reaped(&mut self, child: Pid) {
        for (_, call) in self.movers.extract_if(.., |(mover, _)| *mover == child) {
            _ = self.listener.answer(call, Ok(()));
        }
    }

    fn allocate(&mut self, call: &Call) -> Result<()> {
        let [_, mode, _, length, ..] = call.arguments;
        if mode & PUNCH_HOLE != 0 {
            return Ok(());
        }
        if self.allocated.0.elapsed() >= ALLOCATION.1 {
            self.allocated = (Instant::now(), 0);
        }
        let total = self.allocated.1.checked_add(length).filter(|total| *total <= ALLOCATION.0);
        total.map(|total| self.allocated.1 = total).ok_or(Errno::OPNOTSUPP)
    }
}

impl AsFd for Calls {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
