//! What sandboxes, calls and tenants have used.
//!
//! A sandbox's row grows each time it is measured, and outlasts it. A call's row says what part
//! of that the call accounts for, so only sandboxes' rows are added up.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_runtime::kept::Stats;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Caller, Manager, Sandbox, blocking, lock};
use crate::db::now_ms;
use crate::error::Result;

const GIB: f64 = (1 << 30) as f64;
/// Between two measurements: for a minute after a call, and then while it has processes.
const OFTEN_MS: i64 = 5_000;
const SELDOM_MS: i64 = 60_000;
const MAX_SAMPLES: usize = 360;
/// Rows of calls are dropped once this many rows are newer.
const MAX_ROWS: i64 = 1_000_000;
pub(super) const ADD: &str = "
    INSERT INTO usage (tenant, sandbox, call, started_ms, wall, cpu, gb, gpu, sent, received, number)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
    ON CONFLICT (tenant, sandbox) WHERE call IS NULL DO UPDATE SET wall = wall + ?5,
    cpu = cpu + ?6, gb = gb + ?7, gpu = gpu + ?8, sent = sent + ?9, received = received + ?10";

/// An amount of use.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// Time that it was running, and not paused.
    pub wall_seconds: f64,
    pub cpu_seconds: f64,
    /// The memory limit in GiB, times the wall time. With no limit, the memory in use.
    pub gb_seconds: f64,
    /// The GPUs granted, times the wall time.
    pub gpu_seconds: f64,
    /// A sandbox's bytes to the network, or a call's output.
    pub sent_bytes: u64,
    /// A sandbox's bytes from the network, or a call's input.
    pub received_bytes: u64,
    /// At the server's prices, if it has any.
    pub cost: Option<f64>,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.wall_seconds += other.wall_seconds;
        self.cpu_seconds += other.cpu_seconds;
        self.gb_seconds += other.gb_seconds;
        self.gpu_seconds += other.gpu_seconds;
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.cost = self.cost.into_iter().chain(other.cost).reduce(|own, other| own + other);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    /// Rises from row to row. Pass the last as `after`, for the next page.
    pub number: i64,
    pub tenant: String,
    pub sandbox: Option<String>,
    /// `command`, `code`, or `tool:` and a name.
    pub call: Option<String>,
    pub started_ms: i64,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    #[default]
    Tenant,
    Sandbox,
    Call,
}

/// A keeper's counters when they were last added to the usage.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    at_ms: i64,
    uptime_ms: u64,
    cpu_ms: u64,
    sent: u64,
    received: u64,
}

impl Reading {
    pub fn at(at_ms: i64) -> Self {
        Self { at_ms, ..Self::default() }
    }
}

/// A moment in a sandbox's life.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Sample {
    pub time_ms: i64,
    /// Cores in use since the sample before.
    pub cpus: f64,
    /// CPU time since its processes were last started.
    pub cpu_ms: u64,
    pub memory_bytes: u64,
    /// It may be some seconds old.
    pub disk_bytes: u64,
    pub processes: u32,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Debug, Default)]
pub struct Meter {
    samples: Mutex<VecDeque<Sample>>,
    touched_ms: AtomicI64,
    /// When it is next measured, or 0.
    due_ms: AtomicI64,
    attended: AtomicBool,
}

impl Meter {
    pub fn touch(&self) {
        let now = now_ms();
        self.touched_ms.store(now, Relaxed);
        let sooner = |due| (due == 0 || due > now + OFTEN_MS).then_some(now + OFTEN_MS);
        _ = self.due_ms.fetch_update(Relaxed, Relaxed, sooner);
    }

    pub fn is_due(&self, now: i64) -> bool {
        (1..=now).contains(&self.due_ms.load(Relaxed))
    }

    pub fn claim(&self) -> bool {
        !self.attended.swap(true, Relaxed)
    }

    pub fn release(&self) {
        self.attended.store(false, Relaxed);
    }
}

impl Sandbox {
    /// Its samples, oldest first. The last is taken now, and does not wake it.
    pub async fn samples(self: &Arc<Self>) -> Result<Vec<Sample>> {
        let measure = |this: &Arc<Self>| {
            this.measure();
            Ok(())
        };
        self.run(measure).await?;
        Ok(lock(&self.meter.samples).iter().copied().collect())
    }

    pub(super) fn meter_if_busy(&self) {
        if self.meter.due_ms.load(Relaxed) != 0 {
            self.measure();
        }
    }

    /// Adds what it has used since the last time to its row.
    pub(super) fn measure(&self) {
        let mut samples = lock(&self.meter.samples);
        if self.has_left.load(Relaxed) {
            return;
        }
        let (stats, now) = (self.kept.glance(), now_ms());
        let (last, paused, created) = self.read(|it| (it.reading, it.paused, it.created_ms));
        let (used, reading) = match &stats {
            Some(stats) => self.since(last, stats, now, paused),
            None => (Usage::default(), Reading { at_ms: now, ..last }),
        };
        let stats = stats.unwrap_or_default();
        // What cannot be stored now is counted the next time.
        if self.write(|record| record.reading = reading).is_ok() {
            _ = self.manager.add_usage(self, None, created, &used);
            self.manager.table().tenants.entry(self.tenant.clone()).or_default().cpu_seconds +=
                used.cpu_seconds;
        }

        // Samples that follow each other closely would push the history out.
        let recent =
            samples.len().checked_sub(2).is_some_and(|at| now - samples[at].time_ms < 1000);
        if recent {
            samples.pop_back();
        } else if samples.len() >= MAX_SAMPLES {
            samples.pop_front();
        }
        // Over a few milliseconds, a busy sandbox may have had no turn at all.
        let earlier = samples.iter().rfind(|it| now - it.time_ms >= 500).or(samples.front());
        let (then, cpu) = earlier.map_or((last.at_ms, last.cpu_ms), |it| (it.time_ms, it.cpu_ms));
        samples.push_back(Sample {
            time_ms: now,
            cpus: stats.cpu_ms.saturating_sub(cpu) as f64 / (now - then).max(100) as f64,
            cpu_ms: stats.cpu_ms,
            memory_bytes: stats.memory_bytes,
            disk_bytes: stats.disk_bytes,
            processes: stats.processes,
            sent_bytes: stats.sent_bytes,
            received_bytes: stats.received_bytes,
        });
        let due = match (paused, stats.processes) {
            (true, _) | (_, 0) => 0,
            _ if now - self.meter.touched_ms.load(Relaxed) < SELDOM_MS => now + OFTEN_MS,
            _ => now + SELDOM_MS,
        };
        self.meter.due_ms.store(due, Relaxed);
    }

    fn since(&self, mut last: Reading, stats: &Stats, now: i64, paused: bool) -> (Usage, Reading) {
        let passed = (now - last.at_ms).max(0) as u64;
        // A keeper that is younger than that started its counters again.
        if stats.uptime_ms < passed.max(last.uptime_ms) {
            last = Reading::default();
        }
        let wall = Duration::from_millis(if paused { 0 } else { passed.min(stats.uptime_ms) });
        let reading = Reading {
            at_ms: now,
            uptime_ms: stats.uptime_ms,
            cpu_ms: stats.cpu_ms.max(last.cpu_ms),
            sent: stats.sent_bytes.max(last.sent),
            received: stats.received_bytes.max(last.received),
        };
        let mut used = self.usage(wall, reading.cpu_ms - last.cpu_ms, stats.memory_bytes);
        (used.sent_bytes, used.received_bytes) =
            (reading.sent - last.sent, reading.received - last.received);
        (used, reading)
    }

    /// `memory` counts only where it has no limit.
    pub(super) fn usage(&self, wall: Duration, cpu_ms: u64, memory: u64) -> Usage {
        let wall_seconds = wall.as_secs_f64();
        Usage {
            wall_seconds,
            cpu_seconds: cpu_ms as f64 / 1000.0,
            gb_seconds: self.plan.limits.memory.unwrap_or(memory) as f64 / GIB * wall_seconds,
            gpu_seconds: gpu_count(&self.plan.gpu) as f64 * wall_seconds,
            ..Usage::default()
        }
    }

    /// Records a call that has just ended, and returns its usage with the cost.
    pub(super) fn record_call(&self, call: &str, used: Usage) -> Usage {
        self.meter.touch();
        let started = now_ms() - (used.wall_seconds * 1000.0) as i64;
        _ = self.manager.add_usage(self, Some(call), started, &used);
        self.manager.priced(used)
    }

    /// Does `work` as a call, and charges it all that the sandbox uses meanwhile. It blocks.
    /// `work` returns its bytes in and out too.
    pub fn metered<T>(&self, call: &str, work: impl FnOnce() -> (T, [u64; 2])) -> (T, Usage) {
        let (before, start) = (self.kept.glance().unwrap_or_default(), std::time::Instant::now());
        let (outcome, [received_bytes, sent_bytes]) = work();
        let (wall, after) = (start.elapsed(), self.kept.glance().unwrap_or_default());
        let used = self.usage(wall, after.cpu_ms.saturating_sub(before.cpu_ms), after.memory_bytes);
        (outcome, self.record_call(call, Usage { sent_bytes, received_bytes, ..used }))
    }
}

fn gpu_count(granted: &[String]) -> usize {
    if !granted.iter().any(|it| it == "all" || it.ends_with("=all")) {
        return granted.len();
    }
    let is_gpu =
        |name: &str| name.strip_prefix("nvidia").is_some_and(|it| it.parse::<u32>().is_ok());
    let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    devices.filter(|it| it.file_name().to_str().is_some_and(is_gpu)).count().max(1)
}

impl Manager {
    fn add_usage(
        &self,
        of: &Sandbox,
        call: Option<&str>,
        started: i64,
        used: &Usage,
    ) -> Result<()> {
        let db = self.db.lock();
        let mut add = db.prepare_cached(ADD)?;
        let Usage {
            wall_seconds: wall, cpu_seconds: cpu, gb_seconds: gb, gpu_seconds: gpu, ..
        } = used;
        let (sent, received) = (used.sent_bytes as i64, used.received_bytes as i64);
        add.execute(params![
            of.tenant,
            of.id(),
            call,
            started,
            wall,
            cpu,
            gb,
            gpu,
            sent,
            received,
            self.next_number()
        ])?;
        Ok(())
    }

    fn priced(&self, used: Usage) -> Usage {
        let cost = self.settings.prices.map(|price| {
            used.wall_seconds * price.wall_second
                + used.cpu_seconds * price.cpu_second
                + used.gb_seconds * price.gb_second
                + used.gpu_seconds * price.gpu_second
                + (used.sent_bytes as f64 + used.received_bytes as f64) / GIB * price.gb_transferred
        });
        Usage { cost, ..used }
    }

    /// Up to `limit` rows that `caller` may see, past the one numbered `after`. The first page
    /// brings the sandboxes' rows up to date.
    pub async fn usage(
        self: &Arc<Self>,
        caller: &Caller,
        by: Grouping,
        sandbox: Option<String>,
        (after, limit): (i64, u32),
    ) -> Result<Vec<UsageRow>> {
        let (this, tenant) =
            (self.clone(), (!caller.is_operator()).then(|| caller.tenant().to_owned()));
        blocking(move || {
            let live = match &sandbox {
                _ if by == Grouping::Call || after > 0 => Vec::new(),
                Some(id) => this.find(id).into_iter().collect(),
                None => this.all(),
            };
            let reached = |it: &&Arc<Sandbox>| tenant.as_ref().is_none_or(|own| *own == it.tenant);
            live.iter().filter(reached).for_each(|it| it.measure());
            let of_one = if sandbox.is_some() { "sandbox = ?2" } else { "?2 IS NULL" };
            let chosen = format!("(?1 IS NULL OR tenant = ?1) AND {of_one} AND call IS");
            let query = match by {
                Grouping::Tenant => format!(
                    "SELECT min(number), tenant, NULL, NULL, min(started_ms), sum(wall), sum(cpu), sum(gb),
                     sum(gpu), sum(sent), sum(received) FROM usage WHERE {chosen} NULL
                     GROUP BY tenant HAVING min(number) > ?3 ORDER BY 1 LIMIT ?4"
                ),
                _ => format!(
                    "SELECT * FROM usage WHERE {chosen} {} AND number > ?3 ORDER BY 1 LIMIT ?4",
                    if by == Grouping::Call { "NOT NULL" } else { "NULL" }
                ),
            };
            let db = this.db.lock();
            let mut query = db.prepare_cached(&query)?;
            query.query_and_then(params![tenant, sandbox, after, limit], |it| this.row(it))?.collect()
        })
        .await
    }

    fn row(&self, row: &Row<'_>) -> Result<UsageRow> {
        let (number, tenant, sandbox, call, started_ms, wall, cpu, gb, gpu, sent, received) =
            row.try_into()?;
        let usage = self.priced(Usage {
            wall_seconds: wall,
            cpu_seconds: cpu,
            gb_seconds: gb,
            gpu_seconds: gpu,
            sent_bytes: i64::cast_unsigned(sent),
            received_bytes: i64::cast_unsigned(received),
            cost: None,
        });
        Ok(UsageRow { number, tenant, sandbox, call, started_ms, usage })
    }

    pub(super) fn load_cpu_totals(&self) -> Result<()> {
        let totals: Vec<(String, f64)> = {
            let db = self.db.lock();
            let mut query = db
                .prepare("SELECT tenant, sum(cpu) FROM usage WHERE call IS NULL GROUP BY tenant")?;
            query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?
        };
        for (tenant, seconds) in totals {
            self.table().tenants.entry(tenant).or_default().cpu_seconds = seconds;
        }
        Ok(())
    }

    /// Each tenant's CPU time, as of the last measurements.
    pub fn cpu_totals(&self) -> Vec<(String, f64)> {
        self.table().tenants.iter().map(|(name, it)| (name.clone(), it.cpu_seconds)).collect()
    }

    pub(super) fn prune_calls(&self) -> Result<()> {
        let prune = "DELETE FROM usage
                     WHERE call IS NOT NULL AND
                     number <= (SELECT number FROM usage ORDER BY number DESC LIMIT 1 OFFSET ?1)";
        Ok(_ = self.db.lock().execute(prune, [MAX_ROWS])?)
    }
}
