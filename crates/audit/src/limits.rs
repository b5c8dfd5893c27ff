//! How large logs may grow, and how long they are kept.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// A store's limits. `None` lifts one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in one log. A sandbox whose log is full gets no more traffic.
    pub each_bytes: Option<u64>,
    /// Bytes in all logs, beyond which the oldest are removed.
    pub total_bytes: Option<u64>,
    /// Days after its last record at which a log is removed.
    pub days: Option<u32>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { each_bytes: Some(256 << 20), total_bytes: Some(2 << 30), days: Some(30) }
    }
}

impl Limits {
    /// Whether a log goes, given its last change and the bytes in it and in all newer ones.
    pub(crate) fn expels(&self, changed: SystemTime, bytes: u64) -> bool {
        let age = changed.elapsed().unwrap_or_default();
        self.days.is_some_and(|days| age > Duration::from_hours(24) * days)
            || self.total_bytes.is_some_and(|total| bytes > total)
    }
}
