//! The system call filter: a table with reasons, compiled when Bulkhead is built.

#[cfg(test)]
mod compile;
pub(crate) mod prefix;
pub mod table;
#[cfg(test)]
mod tests;

use bulkhead_sys::seccomp::{Instruction, numbers};
use rustix::io::Errno;

pub(crate) const LOAD: u16 = 0x20;
pub(crate) const IF_EQUAL: u16 = 0x15;
pub(crate) const RETURN: u16 = 0x06;
pub(crate) const NOTIFY: u32 = 0x7fc0_0000;
pub(crate) const ERRNO: u32 = 0x0005_0000;
const ALLOW: u32 = 0x7fff_0000;

const FILTERS: [&[Instruction]; 4] = include!(concat!(env!("OUT_DIR"), "/filters.rs"));

/// The filter for this architecture.
pub(crate) fn filter(tracing: bool, root_caller: bool) -> &'static [Instruction] {
    FILTERS[usize::from(tracing) + 2 * usize::from(root_caller)]
}

/// `filter` with the calls of [`table::NESTING`] allowed, after its test of the architecture.
pub(crate) fn nesting(filter: &[Instruction]) -> Vec<Instruction> {
    let allow = |call| [Instruction(IF_EQUAL, 0, 1, call), Instruction(RETURN, 0, 0, ALLOW)];
    let allowed = include!(concat!(env!("OUT_DIR"), "/nesting.rs")).map(allow);
    let (architecture, rest) = filter.split_at(3);
    [architecture, &rest[..1], allowed.as_flattened(), rest].concat()
}

/// Fails each request for a listener with `EINVAL`. It belongs on top of a filter that tests the
/// architecture.
pub(crate) fn no_listeners() -> [Instruction; 6] {
    const IF_ANY_BIT: u16 = 0x45;
    const NEW_LISTENER: u32 = 8;
    [
        Instruction(LOAD, 0, 0, 0),
        Instruction(IF_EQUAL, 0, 3, numbers::SECCOMP),
        Instruction(LOAD, 0, 0, 24),
        Instruction(IF_ANY_BIT, 0, 1, NEW_LISTENER),
        Instruction(RETURN, 0, 0, ERRNO | Errno::INVAL.raw_os_error() as u32),
        Instruction(RETURN, 0, 0, ALLOW),
    ]
}

/// `filter` for gVisor's kernel. That cannot hand a call to init, so such a call simply fails. Nor
/// does it shield init from signals, so the filter drops them.
pub(crate) fn in_gvisor(filter: &[Instruction]) -> Vec<Instruction> {
    let shield = |call| {
        [
            Instruction(LOAD, 0, 0, 0),
            Instruction(IF_EQUAL, 0, 3, call),
            Instruction(LOAD, 0, 0, 16),
            Instruction(IF_EQUAL, 0, 1, 1),
            Instruction(RETURN, 0, 0, ERRNO),
        ]
    };
    let (architecture, rest) = filter.split_at(3);
    let mut program = [architecture, numbers::SIGNALS.map(shield).as_flattened(), rest].concat();
    for handed_over in program.iter_mut().filter(|it| **it == Instruction(RETURN, 0, 0, NOTIFY)) {
        handed_over.3 = ERRNO | u32::from(table::EPERM);
    }
    program
}
