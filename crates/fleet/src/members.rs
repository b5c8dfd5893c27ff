//! The pods of a fleet, as their Leases tell of them.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::net::SocketAddr;
use std::ops::Add;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use serde::{Deserialize, Serialize};

use crate::{Change, Cluster, Error, Result, follow, tag};

/// How often a pod renews its Lease.
pub const RENEWAL: Duration = Duration::from_secs(2);
const EXPIRY: Duration = Duration::from_secs(10);
const KIND: &str = "pod";
/// Its name has the format's version. Fields are only ever added.
const NOTICE: &str = "bulkhead/notice.v1";

/// What a pod says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    /// Where other pods dial it.
    pub address: SocketAddr,
    /// Whether it takes new sandboxes.
    pub phase: Phase,
    /// Why it is unfit.
    pub reason: Option<String>,
    /// How full it is.
    pub load: Load,
    /// The revision of the tokens that it goes by.
    pub tokens: i64,
    /// A keyed hash of its policy and its secrets.
    pub policy: String,
    /// What each tenant has on it.
    pub tenants: BTreeMap<String, Share>,
}

/// Only a ready pod takes new sandboxes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// It takes them.
    Ready,
    /// It is handing its own over.
    Draining,
    /// It has ended, and its volume holds something of the fleet's.
    Stopped,
    /// It cannot enforce the policy.
    #[serde(other)]
    Unfit,
}

/// How full a pod is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    /// How many it has.
    pub sandboxes: usize,
    /// How many it may have.
    pub max_sandboxes: usize,
    /// The part of its memory that is in use, from 0 to 1.
    pub memory: f32,
}

/// What a tenant has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    /// How many.
    pub sandboxes: u32,
    /// The sum of their memory limits.
    pub memory: u64,
    /// What all that it ever had have used.
    pub cpu_seconds: u64,
}

impl Add for Share {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.saturating_add(other.sandboxes),
            memory: self.memory.saturating_add(other.memory),
            cpu_seconds: self.cpu_seconds.saturating_add(other.cpu_seconds),
        }
    }
}

impl Sum for Share {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        shares.fold(Self::default(), Self::add)
    }
}

impl Notice {
    /// What `tenant` has on this pod.
    pub fn share(&self, tenant: &str) -> Share {
        self.tenants.get(tenant).copied().unwrap_or_default()
    }
}

/// One pod.
#[derive(Clone, Debug)]
pub struct Member {
    /// Its name, which is also its Lease's.
    pub name: String,
    /// What [`tag`] gives for that name.
    pub tag: String,
    /// The last that it said.
    pub notice: Arc<Notice>,
    /// Its Lease is renewed, or else it answers when it is asked.
    pub alive: bool,
    /// The [`Roster::clock`] at which its Lease runs out.
    expiry: Duration,
    version: Option<String>,
}

#[derive(Debug, Default)]
struct Roster {
    members: BTreeMap<String, Member>,
    /// Runs only while this pod hears its own renewals. So no pod's clock is trusted, and an
    /// outage of the API server expires nobody.
    clock: Duration,
    heard: Option<Instant>,
}

/// Keeps this pod's Lease, and knows the others'.
#[derive(Debug)]
pub struct Members {
    cluster: Cluster,
    own: String,
    roster: Mutex<Roster>,
    lease: tokio::sync::Mutex<Option<Lease>>,
}

fn notice(lease: &Lease) -> Option<Notice> {
    serde_json::from_str(lease.annotations().get(NOTICE)?).ok()
}

/// Whether it has run out by this machine's clock, with room for that to be wrong.
fn is_old(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|it| it.renew_time.as_ref());
    let age = renewed.map(|it| Timestamp::now().duration_since(it.0).as_secs());
    age.is_none_or(|age| age > 2 * EXPIRY.as_secs() as i64)
}

impl Roster {
    fn hear(&mut self, own: &str, lease: &Lease) {
        let (name, version) = (lease.name_any(), lease.resource_version());
        let known = self.members.get(&name).map(|it| &it.version);
        let Some(notice) = notice(lease).filter(|_| known != Some(&version)) else { return };
        let alive = notice.phase != Phase::Stopped && (known.is_some() || !is_old(lease));
        if name == own {
            let before = self.heard.replace(Instant::now());
            self.clock += before.map_or(Duration::ZERO, |it| it.elapsed().min(RENEWAL));
        }
        let expiry = if alive { self.clock + EXPIRY } else { Duration::ZERO };
        let (tag, notice) = (tag(&name), notice.into());
        self.members.insert(name.clone(), Member { name, tag, notice, alive, expiry, version });
    }
}

impl Members {
    /// For the pod `own`. It knows of none until it [follows](Self::follow) them.
    pub fn new(cluster: Cluster, own: String) -> Self {
        Self { cluster, own, roster: Mutex::default(), lease: Default::default() }
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps up with the Leases, for ever. `heard` is called with each pod that has news.
    pub async fn follow(&self, mut heard: impl FnMut(&str)) {
        follow(self.cluster.leases(), self.cluster.selector(KIND), |change| {
            let leases = match change {
                Change::All(all) => {
                    self.roster().members.retain(|it, _| all.iter().any(|l| l.name_any() == *it));
                    all
                }
                Change::Put(lease) => vec![lease],
                Change::Gone(lease) => {
                    return drop(self.roster().members.remove(&lease.name_any()));
                }
            };
            leases.iter().for_each(|lease| self.roster().hear(&self.own, lease));
            leases.iter().for_each(|lease| heard(&lease.name_any()));
        })
        .await;
    }

    /// Every pod that has a Lease, by name.
    pub fn all(&self) -> Vec<Member> {
        self.roster().members.values().cloned().collect()
    }

    /// Those that are alive, with this one.
    pub fn alive(&self) -> Vec<Member> {
        self.roster().members.values().filter(|it| it.alive).cloned().collect()
    }

    /// The one with this name.
    pub fn get(&self, pod: &str) -> Option<Member> {
        self.roster().members.get(pod).cloned()
    }

    /// A pod without a Lease is not.
    pub fn is_alive(&self, pod: &str) -> bool {
        self.roster().members.get(pod).is_some_and(|it| it.alive)
    }

    /// The name of the pod whose tag `id` starts with.
    pub fn maker(&self, id: &str) -> Option<String> {
        self.roster().members.values().find(|it| id.starts_with(&it.tag)).map(|it| it.name.clone())
    }

    /// What `tenant` has on the other pods. Of one that is down, only the CPU time counts.
    pub fn share_elsewhere(&self, tenant: &str) -> Share {
        let share = |pod: &Member| match pod.notice.share(tenant) {
            share if pod.alive => share,
            Share { cpu_seconds, .. } => Share { cpu_seconds, ..Share::default() },
        };
        self.roster().members.values().filter(|it| it.name != self.own).map(share).sum()
    }

    /// Whether this pod's renewals have lately come back from the API server.
    pub fn hears(&self) -> bool {
        self.roster().heard.is_some_and(|it| it.elapsed() < 2 * RENEWAL)
    }

    /// The other pods whose Leases say nothing now. They have to be asked.
    pub fn silent(&self) -> Vec<Member> {
        let (hears, roster) = (self.hears(), self.roster());
        let silent = |it: &&Member| it.name != self.own && (!hears || it.expiry <= roster.clock);
        roster.members.values().filter(silent).cloned().collect()
    }

    /// Notes what one of those has answered, unless its Lease has had news meanwhile.
    pub fn answered(&self, asked: &Member, answer: Option<Notice>) {
        let mut roster = self.roster();
        if let Some(it) =
            roster.members.get_mut(&asked.name).filter(|it| it.version == asked.version)
        {
            it.alive = answer.is_some();
            it.notice = answer.map_or_else(|| it.notice.clone(), Arc::new);
        }
    }

    /// Renews this pod's Lease, or makes it.
    pub async fn announce(&self, notice: &Notice) -> Result<()> {
        // A renewal that was given up on may still have arrived.
        match self.renew(notice).await? || self.renew(notice).await? {
            true => Ok(()),
            false => Err(Error(format!("another server renews the Lease {}; stop it", self.own))),
        }
    }

    /// Says whether no other write came first.
    async fn renew(&self, notice: &Notice) -> Result<bool> {
        let (api, step) = (self.cluster.leases(), format!("renew the Lease {}", self.own));
        let (mut last, labels) = (self.lease.lock().await, self.cluster.labels(KIND));
        let known = match last.take() {
            None => Cluster::call(&step, api.get_opt(&self.own)).await?.flatten(),
            known => known,
        };
        if known
            .as_ref()
            .is_some_and(|it| labels.iter().any(|(k, v)| it.labels().get(k) != Some(v)))
        {
            return Err(Error(format!("cannot {step}: it is not this fleet's; rename the pod")));
        }
        let (exists, mut lease) = (known.is_some(), known.unwrap_or_default());
        lease.metadata.name = Some(self.own.clone());
        lease.labels_mut().extend(labels);
        lease.annotations_mut().insert(NOTICE.into(), serde_json::json!(notice).to_string());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.own.clone()),
            lease_duration_seconds: Some(EXPIRY.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let plain = PostParams::default();
        *last = match exists {
            true => Cluster::call(&step, api.replace(&self.own, &plain, &lease)).await?,
            false => Cluster::call(&step, api.create(&plain, &lease)).await?,
        };
        Ok(last.is_some())
    }

    /// Deletes this pod's Lease, so that nobody asks for it any more.
    pub async fn withdraw(&self) -> Result<()> {
        let (api, plain) = (self.cluster.leases(), DeleteParams::default());
        Cluster::call("delete this pod's Lease", api.delete_opt(&self.own, &plain)).await.map(drop)
    }
}

impl Cluster {
    /// The pods that seem to run, and go by tokens older than `revision`.
    pub async fn pods_behind(&self, revision: i64) -> Result<Vec<String>> {
        let (api, pods) = (self.leases(), self.selector(KIND));
        let leases = Self::call("list the pods' Leases", api.list(&pods)).await?;
        let is_behind = |it: Notice| it.phase != Phase::Stopped && it.tokens < revision;
        let leases = leases.into_iter().flatten().filter(|it| !is_old(it));
        Ok(leases.filter(|it| notice(it).is_some_and(is_behind)).map(|it| it.name_any()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(name: &str, version: u32) -> Lease {
        let notice = r#"{"address": "127.0.0.1:1", "phase": "ready", "load": {}, "tokens": 0,
            "policy": "", "tenants": {"acme": {"sandboxes": 1}}, "later": true}"#;
        let metadata = serde_json::json!({
            "name": name, "resourceVersion": version.to_string(), "annotations": {NOTICE: notice},
        });
        let spec = serde_json::json!({"renewTime": MicroTime(Timestamp::now())});
        serde_json::from_value(serde_json::json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[test]
    fn a_lease_runs_out_only_while_this_pod_hears_its_own() {
        let mut roster = Roster::default();
        roster.hear("a", &lease("b", 1));
        let mut renew_after = |gap, version| {
            roster.heard = Some(Instant::now() - Duration::from_secs(gap));
            // A new list repeats what is known, which is no renewal.
            roster.hear("a", &lease("b", 1));
            roster.hear("a", &lease("a", version));
            roster.members["b"].expiry <= roster.clock
        };
        assert!(!renew_after(60, 2), "an outage expired it");
        assert_eq!([3, 4, 5, 6].map(|it| renew_after(2, it)), [false, false, false, true]);
    }
}
