//! The work that time calls for: timeouts, revocations and usage.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::{Manager, OnTimeout, Sandbox, blocking};
use crate::db::now_ms;

const TICK: Duration = Duration::from_millis(500);
/// Sandboxes that are looked after at once.
const WORKERS: usize = 16;
const TICKS_IN_AN_HOUR: u64 = 7200;

impl Manager {
    /// Runs until the server stops.
    pub async fn sweep(self: Arc<Self>) {
        // The commands that an earlier server started wait for their output to be read.
        tokio::spawn(self.clone().take_up_processes());
        let (mut ticks, mut work) = (interval(TICK), JoinSet::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for tick in 0.. {
            if self.stopping.run_until_cancelled(ticks.tick()).await.is_none() {
                break;
            }
            self.drop_dead_callers();
            while work.try_join_next().is_some() {}
            let now = now_ms();
            let is_due = |it: &&Arc<Sandbox>| it.has_expired(now) || it.meter.is_due(now);
            let due: Vec<_> = self.table().by_id.values().filter(is_due).cloned().collect();
            // One that hangs keeps its worker, and is not given another.
            for sandbox in due.into_iter().filter(|it| it.meter.claim()) {
                while work.len() >= WORKERS {
                    work.join_next().await;
                }
                work.spawn_blocking(move || sandbox.attend());
            }
            if tick % TICKS_IN_AN_HOUR == 0 {
                let this = self.clone();
                tokio::spawn(blocking(move || this.prune_calls()));
            }
        }
    }

    async fn take_up_processes(self: Arc<Self>) {
        for sandbox in self.all() {
            _ = sandbox.take_up_processes().await;
        }
    }
}

impl Sandbox {
    fn has_expired(&self, now: i64) -> bool {
        let lifetime = self.plan.limits.lifetime.map(|it| it.as_millis());
        self.read(|record| {
            record.expires_ms.or(record.rest.end_ms()).is_some_and(|end| end <= now)
                || lifetime.is_some_and(|most| (now - record.created_ms).max(0) as u128 > most)
        })
    }

    fn attend(&self) {
        let now = now_ms();
        let pauses = self.read(|it| {
            it.on_timeout == OnTimeout::Pause && it.expires_ms.is_some_and(|end| end <= now)
        });
        let done = match self.has_expired(now) {
            _ if !self.kept.exists() => self.remove_now(),
            true if pauses => self.rest(self.read(|it| it.rest.stops)),
            true => self.remove_now(),
            false => {
                self.measure();
                Ok(())
            }
        };
        if let Err(error) = done {
            self.manager.log.write("failed", json!({"sandbox": self.id(), "error": error.message}));
            std::thread::sleep(Duration::from_secs(1));
        }
        self.meter.release();
    }
}
