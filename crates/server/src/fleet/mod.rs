//! A server as one pod of a fleet: any pod takes any call.
//!
//! `presence` tells the others of this pod, `route` finds the pod that a call is for, `place`
//! chooses one for a new sandbox, and `spread` puts lists together from all of them.

mod peer;
mod place;
mod presence;
pub mod route;
mod spread;
pub mod tokens;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use bulkhead_fleet::{Cluster, Identity, Key, Members, Phase};
use ring::hmac;
use tokio::sync::Notify;

use self::peer::Peer;
pub use self::spread::{Row, Spread, Unanswered, page_of};
use self::tokens::Roll;
use crate::FleetSettings;
use crate::error::{Kind, Result};
use crate::http::{Json, Path, Shared};
use crate::manager::lock;

#[derive(Debug)]
pub struct Fleet {
    pub cluster: Cluster,
    pub pod: String,
    pub members: Members,
    pub store: Option<String>,
    pub drain_time: Duration,
    tag: String,
    /// Where the other pods dial this one.
    address: SocketAddr,
    keys: OnceLock<Keys>,
    tokens: Mutex<Arc<Roll>>,
    troubles: Mutex<Troubles>,
    draining: AtomicBool,
    /// Has the Lease renewed now.
    news: Notify,
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    last_number: AtomicI64,
}

/// What follows from the fleet's key.
#[derive(Debug)]
struct Keys {
    own: Key,
    identity: Identity,
    passes: hmac::Key,
    /// The keyed hash of this pod's policy and secrets.
    policy: String,
}

#[derive(Debug, Default)]
struct Troubles {
    /// Why it takes no call.
    outside: Option<String>,
    /// Why it takes no new sandbox.
    unfit: Option<String>,
}

impl Fleet {
    /// `bound` is the address of the peers' port.
    pub async fn open(settings: &FleetSettings, bound: SocketAddr) -> Result<Arc<Self>> {
        settings.store.as_deref().map(crate::handover::check_store).transpose()?;
        let cluster = Cluster::connect(&settings.name).await?;
        let (pod, mut address) = (&settings.pod, settings.peer_address.unwrap_or(bound));
        if address.port() == 0 {
            address.set_port(bound.port());
        }
        if address.ip().is_unspecified() {
            return Kind::Refused
                .fail("give the address that other pods dial, with --peer-address");
        }
        let outside = Some("this pod has not joined its fleet yet".into());
        let (keys, tokens, draining, news, peers, last_number) = Default::default();
        Ok(Arc::new(Self {
            members: Members::new(cluster.clone(), pod.clone()),
            pod: pod.clone(),
            store: settings.store.clone(),
            drain_time: settings.drain_time,
            tag: bulkhead_fleet::tag(pod),
            troubles: Troubles { outside, unfit: None }.into(),
            cluster,
            address,
            keys,
            tokens,
            draining,
            news,
            peers,
            last_number,
        }))
    }

    fn keys(&self) -> Result<&Keys> {
        self.keys.get().ok_or_else(|| Kind::Unavailable.because("this pod has not joined yet"))
    }

    /// The fleet's key, once the pod has joined.
    pub fn key(&self) -> Result<&Key> {
        self.keys().map(|it| &it.own)
    }

    /// Signs passes, so that they hold on every pod.
    pub fn pass_key(&self) -> Option<&hmac::Key> {
        self.keys.get().map(|it| &it.passes)
    }

    pub fn tokens(&self) -> Arc<Roll> {
        lock(&self.tokens).clone()
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// With a reason, no new sandbox comes to this pod, and it is not ready.
    pub fn set_unfit(&self, reason: Option<String>) {
        lock(&self.troubles).unfit = reason;
        self.news.notify_one();
    }

    fn phase(&self) -> (Phase, Option<String>) {
        let troubles = lock(&self.troubles);
        match troubles.outside.as_ref().or(troubles.unfit.as_ref()) {
            _ if self.is_draining() => (Phase::Draining, Some("this pod is draining".into())),
            Some(reason) => (Phase::Unfit, Some(reason.clone())),
            None => (Phase::Ready, None),
        }
    }

    /// Fails with the reason why this pod takes no new sandbox.
    pub fn check_ready(&self) -> Result<()> {
        self.phase().1.map_or(Ok(()), |reason| Kind::Unavailable.fail(reason))
    }

    /// Makes a random id say which pod has made it.
    pub fn tagged(&self, id: &str) -> String {
        format!("{}{}", self.tag, &id[self.tag.len()..])
    }

    /// A number for a new row. It is the time in microseconds, so all pods' rows are in one order.
    pub fn next_number(&self) -> i64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let next = |last: i64| now.max(last + 1);
        next(self.last_number.update(Relaxed, Relaxed, next))
    }
}

/// What only a pod can call. No client's call reaches these, even when a pod passes it on.
pub fn peer_routes() -> Router<Shared> {
    let share = async |State(manager): State<Shared>, Path(tenant): Path<String>| {
        Json(manager.share(&tenant))
    };
    crate::handover::routes()
        .route("/peer/news", get(presence::news))
        .route("/peer/shares/{tenant}", get(share))
        .route("/peer/signed/{method}", get(route::signed))
}
