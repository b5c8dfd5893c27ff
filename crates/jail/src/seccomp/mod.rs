//! The system call filter: a table with reasons, compiled when Bulkhead is built.

#[cfg(test)]
mod compile;
pub mod table;
#[cfg(test)]
mod tests;

use bulkhead_sys::seccomp::Instruction;

const FILTERS: [&[Instruction]; 4] = include!(concat!(env!("OUT_DIR"), "/filters.rs"));

/// The filter for this architecture.
pub(crate) fn filter(tracing: bool, root_caller: bool) -> &'static [Instruction] {
    FILTERS[usize::from(tracing) + 2 * usize::from(root_caller)]
}
