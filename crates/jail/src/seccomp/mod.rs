//! The system call filter: a table with reasons, compiled when Bulkhead is built.

#[cfg(test)]
mod compile;
pub mod table;
#[cfg(test)]
mod tests;

use bulkhead_sys::seccomp::Instruction;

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

/// `filter` for a kernel that cannot hand a call to init. Such a call simply fails.
pub(crate) fn unheard(filter: &[Instruction]) -> Vec<Instruction> {
    let refuse = Instruction(RETURN, 0, 0, ERRNO | u32::from(table::EPERM));
    filter
        .iter()
        .map(|it| if *it == Instruction(RETURN, 0, 0, NOTIFY) { refuse } else { *it })
        .collect()
}
