//! The system calls that the filter hands to init.
//!
//! An answer never does a call's work with init's rights. It fails the call, or lets it go on to
//! the kernel, which then judges it as it would have anyway.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bulkhead_sys::seccomp::{self, Call, Instruction, Listener, numbers};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::renames;
use crate::layout::{Layout, Storage};
use crate::seccomp::{ERRNO, IF_EQUAL, LOAD, NOTIFY, RETURN};

/// `fallocate` claims space faster than any watcher could look, so it gets this much in each
/// period. Beyond that it is "not supported", and programs write the bytes instead.
const ALLOCATION: (u64, Duration) = (128 << 20, Duration::from_millis(125));
const PUNCH_HOLE: u64 = 2;
/// The ioctls that do what `fallocate` does.
const RESERVING_IOCTLS: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

const UNSUPPORTED: u32 = ERRNO | Errno::OPNOTSUPP.raw_os_error() as u32;

/// Installs `filter`, after the rules that the layout's storage needs. The filter allows every
/// call that those name.
pub(super) fn install(filter: &[Instruction], layout: &Layout) -> Result<Option<Listener>> {
    let layered = layout.storage.as_ref().is_some_and(Storage::has_overlay);
    if !layered && !layout.metered {
        return seccomp::install(filter);
    }
    let program = |heard: bool| {
        let on = |value, outcome| {
            [Instruction(IF_EQUAL, 0, 1, value), Instruction(RETURN, 0, 0, outcome)]
        };
        let mut rules = vec![Instruction(LOAD, 0, 0, 0)];
        if layered && heard {
            rules.extend(numbers::RENAMES.iter().flat_map(|call| on(*call, NOTIFY)));
        }
        if layout.metered {
            rules.extend(on(numbers::FALLOCATE, if heard { NOTIFY } else { UNSUPPORTED }));
            let rest = 1 + 2 * RESERVING_IOCTLS.len() as u8;
            rules.extend([
                Instruction(IF_EQUAL, 0, rest, numbers::IOCTL),
                Instruction(LOAD, 0, 0, 24),
            ]);
            rules.extend(RESERVING_IOCTLS.iter().flat_map(|request| on(*request, UNSUPPORTED)));
        }
        // The filter begins by refusing other architectures, and that must still come first.
        let (architecture, rest) = filter.split_at(3);
        [architecture, &rules, rest].concat()
    };
    seccomp::install_serving(&program(true), &program(false))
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
    pub fn answer(&mut self) -> bool {
        // Taking and answering fail only if the caller has been killed meanwhile.
        let Ok(call) = self.listener.next() else { return false };
        let verdict = match call.number {
            numbers::FALLOCATE => self.allocate(&call),
            number if numbers::RENAMES.contains(&number) => {
                let is_mover =
                    self.movers.iter().any(|(pid, _)| pid.as_raw_pid() as u32 == call.thread);
                if !is_mover && let Some(mover) = renames::prepare(&call) {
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
