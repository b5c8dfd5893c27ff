//! Makes sandboxes from E2B's requests.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use futures_util::TryFutureExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::describe::{Asked, opened};
use super::input::{self, Domain};
use super::network::Network;
use super::{lifetime, templates};
use crate::error::{Error, Kind, Result};
use crate::http::{Json, Shared};
use crate::manager::{Caller, Manager, NewSandbox, OnTimeout, lock};

/// Idempotency keys that are remembered, and the length of each.
const MAX_KEYS: usize = 1024;
const MAX_KEY_BYTES: usize = 512;
/// Programs expect a bare `pip install` to work. With this it installs into the home, also where a
/// distribution guards its Python.
const PIP_ANYWHERE: &str = "PIP_BREAK_SYSTEM_PACKAGES";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u16>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// A sandbox's id, once it is made.
type Made = Arc<OnceCell<String>>;

/// The last requests that had an idempotency key, by token and key.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(i64, String, Made)>>);

impl Recent {
    fn entry(&self, caller: &Caller, key: &str) -> Result<Made> {
        if key.len() > MAX_KEY_BYTES {
            return Kind::BadRequest
                .fail(format!("an idempotency key may have {MAX_KEY_BYTES} bytes"));
        }
        let (mut all, token) = (lock(&self.0), caller.token().id);
        let known = all.iter().find(|it| it.0 == token && it.1 == key).map(|it| it.2.clone());
        Ok(known.unwrap_or_else(|| {
            let made = Arc::<OnceCell<_>>::default();
            all.truncate(MAX_KEYS - 1);
            all.push_front((token, key.into(), made.clone()));
            made
        }))
    }
}

pub async fn create(
    State(manager): State<Shared>,
    Extension(recent): Extension<Arc<Recent>>,
    caller: Caller,
    domain: Domain,
    headers: HeaderMap,
    Json(asked): Json<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let new = asked.into_new(&manager, &caller).await?;
    let key = input::text(&headers, "idempotency-key");
    let made = key.map(|key| recent.entry(&caller, key)).transpose()?.unwrap_or_default();
    // A task of its own notes the id, also if the client leaves and then asks again.
    let task = tokio::spawn(async move {
        let create = || manager.create(&caller, new).map_ok(|it| it.id().to_owned());
        opened(&manager.access(&caller, made.get_or_try_init(create).await?)?, &domain)
    });
    let answer = task.await.map_err(|cause| Error::of_host("make the sandbox", cause))??;
    Ok((StatusCode::CREATED, Json(answer)))
}

impl Create {
    async fn into_new(self, manager: &Manager, caller: &Caller) -> Result<NewSandbox> {
        let mut network = self.network.unwrap_or_default();
        super::refuse_others(&self.others).and_then(|()| network.check())?;
        network.egress.internet = self.internet;
        let template = self.template.unwrap_or_else(|| templates::BASE.into());
        let mut new = templates::resolve(manager, caller, &template).await?;
        (new.wish.allow, new.wish.deny) = network.egress.rules(caller.ceiling())?;
        new.wish.env = self.env_vars.unwrap_or_default();
        if !caller.ceiling().env.contains_key(PIP_ANYWHERE) {
            new.wish.env.entry(PIP_ANYWHERE.into()).or_insert_with(|| "1".into());
        }
        new.wish.memory = self.memory_mb.map(|it| u64::from(it) << 20);
        new.wish.millicpus = self.cpu_count.map(|it| u32::from(it) * 1000);
        if self.memory_mb == Some(0) || self.cpu_count == Some(0) {
            return Kind::BadRequest.fail("cpuCount and memoryMB must be at least 1");
        }
        new.metadata = self.metadata.unwrap_or_default();
        new.timeout = Some(lifetime(self.timeout));
        new.on_timeout = if self.auto_pause { OnTimeout::Pause } else { OnTimeout::Remove };
        new.auto_resume = self.auto_resume.is_some_and(|it| it.enabled);
        new.public = network.allow_public_traffic.unwrap_or(true);
        new.rest.stops = self.auto_pause_memory == Some(false);
        new.rest.retention = self.paused_retention_seconds.map(|it| Duration::from_secs(it.into()));
        Asked { template, egress: network.egress }.store(&mut new.extra);
        Ok(new)
    }
}
