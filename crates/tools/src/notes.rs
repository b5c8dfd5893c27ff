//! The line that says which limit ended a run, and which flag sets it.

use bulkhead_plan::code::Verdict;
use bulkhead_plan::report::Reason;
use bulkhead_wasm::Limits;

use crate::error::shown;

/// Notes that a sandbox may add to one verdict.
const MAX_NOTES: usize = 8;

/// Makes a worker's notes safe to print, and adds the one for the limit that ended it.
pub fn explain(verdict: &mut Verdict, limits: &Limits, on_wasm: bool) {
    verdict.notes.truncate(MAX_NOTES);
    verdict.notes.iter_mut().for_each(|note| *note = shown(note));
    verdict.notes.extend(note(verdict, limits, on_wasm));
}

fn note(verdict: &Verdict, limits: &Limits, on_wasm: bool) -> Option<String> {
    let (limit, flag) = match verdict.exit.reason {
        Reason::Timeout => (format!("the time limit of {:?}", limits.timeout?), "timeout"),
        Reason::OutOfFuel => (format!("the fuel limit of {}", limits.fuel?), "fuel"),
        Reason::OutOfMemory => (format!("the memory limit of {}", size(limits.memory?)), "memory"),
        Reason::OutputLimit => {
            (format!("the output limit of {}", size(limits.output?)), "max-output")
        }
        Reason::TableLimit => {
            (format!("the table limit of {} elements", limits.table?), "max-table")
        }
        // An interpreter that raised an error has a limit of its own.
        Reason::StackOverflow if on_wasm && verdict.error.is_none() => {
            ("the stack limit".into(), "stack")
        }
        _ => return None,
    };
    Some(format!("{limit} ended the code; --{flag} sets it"))
}

fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let whole = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    whole.map_or_else(
        || format!("{bytes} bytes"),
        |(shift, unit)| format!("{} {unit}", bytes >> shift),
    )
}
