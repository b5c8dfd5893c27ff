//! Slows a flood of packets, because the gateway's CPU time is not charged to the sandbox.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::limits;

/// Windows are short, so that a burst over the rate is delayed by little.
const WINDOWS_PER_SECOND: u32 = 10;

/// A budget of packets that any number of tasks may share.
#[derive(Default)]
pub struct Pace {
    window_end: Cell<Option<Instant>>,
    left: Cell<u32>,
}

impl Pace {
    /// Takes one packet from the budget, and waits for a window that has room for it.
    pub async fn step(&self) {
        while self.left.get() == 0 {
            let now = Instant::now();
            match self.window_end.get() {
                Some(end) if now < end => sleep_until(end).await,
                _ => {
                    self.window_end.set(Some(now + Duration::from_secs(1) / WINDOWS_PER_SECOND));
                    self.left.set(limits::PACKETS_PER_SECOND / WINDOWS_PER_SECOND);
                }
            }
        }
        self.left.update(|left| left - 1);
    }
}
