//! A sandbox as E2B's API describes it.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::input::Domain;
use super::network::Egress;
use super::{templates, timestamp};
use crate::error::Result;
use crate::manager::{Access, OnTimeout, Pass, Record, Sample, Sandbox};

/// The version of E2B's agent whose calls are all served. The SDKs choose features by it.
const ENVD_VERSION: &str = "0.6.13";
/// The end of a sandbox that has none: the start of the year 9999.
const NEVER_MS: i64 = 253_370_764_800_000;

static HOST_CORES: LazyLock<u32> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get) as u32);

/// What is stored of a client's request, beyond what the manager has.
#[derive(Debug, Serialize, Deserialize)]
pub struct Asked {
    pub template: String,
    #[serde(default)]
    pub egress: Egress,
}

impl Asked {
    const KEY: &str = "e2b.1";

    pub fn of(record: &Record) -> Self {
        let stored = record.extra.get(Self::KEY).and_then(|it| Self::deserialize(it).ok());
        let template = || record.image.as_deref().unwrap_or(templates::BASE).into();
        stored.unwrap_or_else(|| Self { template: template(), egress: Egress::default() })
    }

    pub fn store(&self, extra: &mut BTreeMap<String, Value>) {
        extra.insert(Self::KEY.into(), json!(self));
    }
}

fn millicpus(sandbox: &Sandbox) -> u32 {
    sandbox.plan.limits.millicpus.unwrap_or_else(|| *HOST_CORES * 1000).max(1)
}

fn memory(sandbox: &Sandbox) -> u64 {
    let host = || {
        let found = rustix::system::sysinfo();
        found.totalram * u64::from(found.mem_unit)
    };
    sandbox.plan.limits.memory.unwrap_or_else(host)
}

/// All that any of the API's answers has, but for tokens.
pub fn described(sandbox: &Sandbox, domain: &Domain) -> Value {
    sandbox.read(|record| {
        let Asked { template, egress } = Asked::of(record);
        let pauses = record.on_timeout == OnTimeout::Pause;
        let end = if record.paused { record.rest.since_ms } else { record.expires_ms };
        json!({
            "sandboxID": sandbox.id(),
            "templateID": template,
            "alias": template,
            "clientID": "bulkhead",
            "envdVersion": ENVD_VERSION,
            "domain": domain.0,
            "state": if record.paused { "paused" } else { "running" },
            "startedAt": timestamp(record.created_ms),
            "endAt": timestamp(end.unwrap_or(NEVER_MS).min(NEVER_MS)),
            "expiresAt": record.rest.end_ms().map(timestamp),
            "pausedRetentionSeconds": record.rest.retention.map(|it| it.as_secs()),
            "cpuCount": millicpus(sandbox).div_ceil(1000),
            "memoryMB": memory(sandbox) >> 20,
            "diskSizeMB": sandbox.plan.limits.disk.unwrap_or(0) >> 20,
            "metadata": record.metadata,
            "allowInternetAccess": egress.internet,
            "network": {
                "allowOut": egress.allow_out,
                "denyOut": egress.deny_out,
                "allowPublicTraffic": record.public,
            },
            "lifecycle": {
                "onTimeout": if pauses { "pause" } else { "kill" },
                "autoResume": record.auto_resume,
            },
        })
    })
}

/// The same, for a client that is about to use it.
pub fn opened(access: &Access, domain: &Domain) -> Result<Value> {
    let mut all = described(access, domain);
    all["envdAccessToken"] = access.pass(Pass::Inside)?.into();
    all["trafficAccessToken"] = access.pass(Pass::Traffic)?.into();
    Ok(all)
}

pub fn metric(sandbox: &Sandbox, sample: &Sample) -> Value {
    let millicpus = millicpus(sandbox);
    json!({
        "timestamp": timestamp(sample.time_ms),
        "timestampUnix": sample.time_ms / 1000,
        "cpuCount": millicpus.div_ceil(1000),
        "cpuUsedPct": (sample.cpus * 100_000.0 / f64::from(millicpus)).min(100.0),
        "memUsed": sample.memory_bytes,
        "memTotal": memory(sandbox),
        "memCache": 0,
        "diskUsed": sample.disk_bytes,
        "diskTotal": sandbox.plan.limits.disk.unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stored_form_still_reads() {
        let egress = json!({"allowOut": ["a.test"], "denyOut": [], "allow_internet_access": false});
        let stored = json!({"extra": {"e2b.1": {"template": "mine", "egress": egress}}});
        let asked = Asked::of(&serde_json::from_value(stored).unwrap());
        assert_eq!((&*asked.template, json!(asked.egress)), ("mine", egress));
    }
}
