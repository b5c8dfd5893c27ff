//! Joins the fleet, keeps this pod's Lease and tokens current, and leaves.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs};

use axum::extract::State;
use bulkhead_fleet::{Identity, Key, Load, Member, Notice, Phase, RENEWAL};
use bulkhead_plan::Plan;
use bulkhead_plan::secret::{Secret, Source};
use futures_util::future::join_all;
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::tokens::{Document, Roll};
use super::{Fleet, Keys};
use crate::error::{Error, Kind, Result};
use crate::handover;
use crate::http::{Json, Query, Shared};
use crate::manager::lock;

/// A Lease's annotations hold 256 KiB. The tenants with the most sandboxes are named.
const MAX_TENANTS: usize = 1500;

#[derive(Deserialize)]
pub struct Known {
    tokens: i64,
}

/// What a pod tells one that cannot read its Lease.
#[derive(Serialize, Deserialize)]
pub struct News {
    notice: Notice,
    /// Only if they are newer than the asker's.
    tokens: Option<Document>,
}

pub async fn news(State(manager): State<Shared>, Query(known): Query<Known>) -> Result<Json<News>> {
    let fleet = manager.fleet()?;
    let roll = fleet.tokens();
    let tokens = (roll.document.revision > known.tokens).then(|| roll.document.clone());
    Ok(Json(News { notice: fleet.notice(&manager)?, tokens }))
}

impl Fleet {
    /// Waits for the fleet's key, and returns the TLS settings of the peers' port.
    pub async fn enter(&self, manager: &Shared) -> Arc<rustls::ServerConfig> {
        let enter = async || {
            let state = self.cluster.state::<Error>(|_| Ok(None)).await?;
            self.take_tokens(Document::read(&state.tokens)?);
            let keys = Keys {
                identity: Identity::new(&state.key, &self.pod)?,
                passes: hmac::Key::new(hmac::HMAC_SHA256, &state.key.derive("passes")),
                policy: digest(&state.key, &manager.settings.policy),
                own: state.key,
            };
            Ok(self.keys.get_or_init(|| keys).identity.server.clone())
        };
        self.persist(manager, enter).await
    }

    /// Runs for as long as the pod does. Call it after [`Self::enter`].
    pub async fn stay(&self, manager: &Shared) {
        let heard =
            |pod: &str| _ = lock(&self.peers).get(pod).map(|it| it.placed.store(0, Relaxed));
        let join = async {
            self.persist(manager, async || self.announce(manager).await).await;
            tokio::join!(self.renew(manager), async {
                while self.members.get(&self.pod).is_none() {
                    sleep(Duration::from_millis(10)).await;
                }
                self.persist(manager, async || self.check_tag()).await;
                self.persist(manager, async || handover::start(manager).await).await;
                // It takes calls from the first that it hears of them.
                self.follow_tokens(manager).await;
            });
        };
        tokio::join!(self.members.follow(heard), self.ask_the_silent(), join);
    }

    /// Tries a step of joining until it works. `/ready` tells why it does not.
    async fn persist<T, F>(&self, manager: &Shared, step: impl Fn() -> F) -> T
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match step().await {
                Ok(outcome) => return outcome,
                Err(error) => self.set_outside(manager, Some(error.message)),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    fn set_outside(&self, manager: &Shared, reason: Option<String>) {
        if std::mem::replace(&mut lock(&self.troubles).outside, reason.clone()) != reason {
            let event = if reason.is_some() { "not_joined" } else { "joined" };
            manager.log.write(event, json!({"pod": self.pod, "reason": reason}));
            self.news.notify_one();
        }
    }

    fn check_tag(&self) -> Result<()> {
        match self.members.all().iter().find(|it| it.tag == self.tag && it.name != self.pod) {
            Some(twin) => Kind::Refused
                .fail(format!("this pod's ids would look like {}'s; rename the fleet", twin.name)),
            None => Ok(()),
        }
    }

    /// A Secret that cannot be read may hold a revocation, so then no call is taken.
    async fn follow_tokens(&self, manager: &Shared) {
        let read = |state: bulkhead_fleet::Result<bulkhead_fleet::State>| {
            let state = state?;
            if state.key != *self.key()? {
                return Kind::Refused.fail("the fleet's key has changed; restart this pod");
            }
            Document::read(&state.tokens).map(|it| self.take_tokens(it))
        };
        let tell = |state| {
            let failure = read(state).err();
            if failure.is_some() {
                self.take_tokens(Document::default());
            }
            self.set_outside(manager, failure.map(|it| it.message));
        };
        self.cluster.follow_state(tell).await;
    }

    /// An older document would undo a revocation. An empty one has no revision, and always counts.
    fn take_tokens(&self, document: Document) {
        let mut roll = lock(&self.tokens);
        if document.revision == 0 || document.revision > roll.document.revision {
            *roll = Roll::of(document).into();
            self.news.notify_one();
        }
    }

    fn notice(&self, manager: &Shared) -> Result<Notice> {
        let ((phase, reason), mut tenants) = (self.phase(), manager.shares());
        tenants.sort_by_key(|(_, share)| std::cmp::Reverse((share.sandboxes, share.cpu_seconds)));
        let max_sandboxes = manager.settings.max_sandboxes;
        Ok(Notice {
            address: self.address,
            load: Load { sandboxes: manager.count(), max_sandboxes, memory: memory_in_use() },
            tokens: self.tokens().document.revision,
            policy: self.keys()?.policy.clone(),
            tenants: tenants.into_iter().take(MAX_TENANTS).collect(),
            phase,
            reason,
        })
    }

    async fn announce(&self, manager: &Shared) -> Result<()> {
        Ok(self.members.announce(&self.notice(manager)?).await?)
    }

    async fn renew(&self, manager: &Shared) {
        let mut fails = false;
        loop {
            _ = timeout(RENEWAL, self.news.notified()).await;
            let failure = self.announce(manager).await.err().map(|it| it.message);
            if std::mem::replace(&mut fails, failure.is_some()) != fails {
                let event = if fails { "cluster_lost" } else { "cluster_back" };
                manager.log.write(event, json!({"error": failure}));
            }
        }
    }

    /// Tells a pod that is down from one that only cannot reach the API server. This is also how
    /// a pod that cannot reach it hears of loads and revocations.
    async fn ask_the_silent(&self) {
        let ask = async |member: Member| {
            let path = format!("/peer/news?tokens={}", self.tokens().document.revision);
            let news = self.fetch::<News>(&member, &path).await.ok();
            let (notice, tokens) = news.map(|it| (it.notice, it.tokens)).unzip();
            tokens.flatten().into_iter().for_each(|it| self.take_tokens(it));
            self.members.answered(&member, notice);
        };
        loop {
            sleep(RENEWAL).await;
            join_all(self.members.silent().into_iter().map(ask)).await;
            self.drop_lost_peers();
        }
    }

    /// Takes no more sandboxes, and hands over those that it has. Says whether nothing is left.
    pub async fn drain(&self, manager: &Shared) -> bool {
        self.draining.store(true, Relaxed);
        manager.log.write("draining", json!({"pod": self.pod}));
        let joined = lock(&self.troubles).outside.is_none();
        joined && tokio::join!(self.announce(manager), handover::drain(manager)).1
    }

    /// Call last. The Lease stays while the volume holds anything, so that calls say where it is.
    pub async fn leave(&self, manager: &Shared, nothing_is_left: bool) {
        let Ok(notice) = self.notice(manager) else { return };
        let stopped = Notice { phase: Phase::Stopped, reason: None, ..notice };
        let left = match nothing_is_left || manager.is_unused() {
            true => self.members.withdraw().await,
            false => self.members.announce(&stopped).await,
        };
        manager.log.write("left", json!({"error": left.err().map(|it| it.0)}));
    }
}

/// Pods with the same policy and the same variables and files for its secrets have the same digest.
fn digest(key: &Key, policy: &Plan) -> String {
    let value = |secret: &Secret| match &secret.source {
        Source::Vault(name) | Source::Env(name) => Some(env::var_os(name)?.into_encoded_bytes()),
        Source::File(path) => fs::read(path).ok(),
        _ => None,
    };
    let values: Vec<_> = policy.network.secrets.iter().map(value).collect();
    let key = hmac::Key::new(hmac::HMAC_SHA256, &key.derive("policy"));
    let tag = hmac::sign(&key, json!([policy, values]).to_string().as_bytes());
    data_encoding::HEXLOWER.encode(&tag.as_ref()[..8])
}

/// The larger part: of the container's limit, or of the node's memory. Idle file pages are free.
fn memory_in_use() -> f32 {
    let number = |path: &str, label: &str| -> Option<f32> {
        let text = fs::read_to_string(path).ok()?;
        text.lines().find_map(|it| it.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
    };
    let own = |name, label| number(&format!("/sys/fs/cgroup/memory.{name}"), label);
    let container =
        || Some((own("current", "")? - own("stat", "inactive_file ")?) / own("max", "")?);
    let node = |label| number("/proc/meminfo", label);
    let node = || Some(1.0 - node("MemAvailable:")? / node("MemTotal:")?);
    container().unwrap_or(0.0).max(node().unwrap_or(0.0))
}
