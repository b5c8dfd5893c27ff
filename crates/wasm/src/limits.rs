//! What one run may use, and the guard on memories and tables.

use std::time::Duration;

use bulkhead_plan::report::Reason;
use serde::{Deserialize, Serialize};

/// How long an interpreter gets to unwind once a limit has interrupted it.
pub const GRACE: Duration = Duration::from_secs(2);

/// What one run may use. `None` is no limit. The stack's is in [`Settings`](crate::Settings).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Fuel: about one for each instruction.
    pub fuel: Option<u64>,
    /// Wall time, which also runs while the guest sleeps or waits.
    pub timeout: Option<Duration>,
    /// Bytes in all its memories.
    pub memory: Option<u64>,
    /// Elements in all its tables.
    pub table: Option<u64>,
    /// Bytes on standard output and error together.
    pub output: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        let (memory, table, output) = (Some(384 << 20), Some(1_000_000), Some(16 << 20));
        Self { fuel: None, timeout: None, memory, table, output }
    }
}

/// The error with which the host ends a guest.
#[derive(Debug, thiserror::Error)]
#[error("stopped: {0:?}")]
pub(crate) struct Stop(pub Reason);

/// Sums a store's memories and tables.
#[derive(Debug, Default)]
pub(crate) struct Limiter {
    pub limits: Limits,
    /// Whether too much memory is only refused, so that an interpreter can raise its own error.
    pub lenient: bool,
    pub refused: bool,
    bytes: u64,
    elements: u64,
}

/// Adds the growth to `used`, unless that would pass `limit`.
fn take(used: &mut u64, current: usize, desired: usize, limit: Option<u64>) -> bool {
    let total = used.saturating_add(desired.saturating_sub(current) as u64);
    let fits = limit.is_none_or(|limit| total <= limit);
    if fits {
        *used = total;
    }
    fits
}

impl wasmtime::ResourceLimiter for Limiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let mut bytes = self.bytes;
        if !take(&mut bytes, current, desired, self.limits.memory) {
            self.refused = true;
            return if self.lenient { Ok(false) } else { Err(Stop(Reason::OutOfMemory).into()) };
        }
        let possible = maximum.is_none_or(|maximum| desired <= maximum);
        if possible {
            self.bytes = bytes;
        }
        Ok(possible)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let mut elements = self.elements;
        if !take(&mut elements, current, desired, self.limits.table) {
            return Err(Stop(Reason::TableLimit).into());
        }
        let possible = maximum.is_none_or(|maximum| desired <= maximum);
        if possible {
            self.elements = elements;
        }
        Ok(possible)
    }
}
