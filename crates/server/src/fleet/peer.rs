//! Calls to other pods: this pod's own, and those of clients that it passes on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderName, header};
use axum::response::Response;
use bulkhead_fleet::{Link, Member, Share};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Fleet;
use crate::error::{Error, Kind, Result};
use crate::http::relay::{self, cut_at};
use crate::manager::lock;

/// On every call of a client's that goes between pods: how often it has been passed on.
pub const HOPS: HeaderName = HeaderName::from_static("bulkhead-hops");
/// For a question that a pod answers from what it has at hand.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct Peer {
    link: Link<Body>,
    /// Cancelled when the pod is known to be down. One that hangs would hold its calls for ever.
    lost: CancellationToken,
    /// Sandboxes that were sent there since its last notice.
    pub placed: AtomicUsize,
}

/// Marks the answer to a call that was passed on.
#[derive(Clone, Copy)]
pub struct Forwarded;

/// Why a pod gave no answer.
pub struct Failure {
    pub error: Error,
    /// Whether it may have acted on the call.
    pub was_sent: bool,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Failure {
    fn of(pod: &str, how: &str, was_sent: bool) -> Self {
        let advice = "its sandboxes cannot be used until it is back, and the others can";
        let error = Kind::PodUnavailable.because(format!("the pod {pod} {how}; {advice}"));
        Self { error, was_sent }
    }
}

impl Fleet {
    pub(super) fn peer(&self, member: &Member) -> Result<Arc<Peer>> {
        let (mut peers, address) = (lock(&self.peers), member.notice.address);
        if let Some(peer) = peers.get(&member.name).filter(|it| it.link.address == address) {
            return Ok(peer.clone());
        }
        let link = self.keys()?.identity.link(&member.name, address)?;
        let peer = Arc::new(Peer { link, lost: Default::default(), placed: 0.into() });
        peers.insert(member.name.clone(), peer.clone()).inspect(|old| old.lost.cancel());
        Ok(peer)
    }

    pub(super) fn drop_lost_peers(&self) {
        let mut peers = lock(&self.peers);
        let lost = peers.extract_if(|pod, _| !self.members.is_alive(pod));
        lost.for_each(|(_, peer)| peer.lost.cancel());
    }

    fn living(&self, pod: &str) -> Result<Member, Failure> {
        let member = self.members.get(pod).filter(|it| it.alive);
        member.ok_or_else(|| Failure::of(pod, "is down", false))
    }

    /// Also returns what tells that the pod is lost.
    async fn send(
        &self,
        to: &Member,
        request: Request,
    ) -> Result<(Response, CancellationToken), Failure> {
        let peer = self.peer(to).map_err(|error| Failure { error, was_sent: false })?;
        let response = match peer.lost.run_until_cancelled(peer.link.send(request)).await {
            Some(Ok(response)) => response,
            Some(Err(cause)) if cause.is_connect() => {
                return Err(Failure::of(&to.name, "cannot be reached", false));
            }
            _ => return Err(Failure::of(&to.name, "broke off before it answered", true)),
        };
        let lost = peer.lost.clone();
        let end = async move {
            lost.cancelled().await;
            "the pod is down"
        };
        Ok((response.map(|body| cut_at(Body::new(body), end)), peer.lost.clone()))
    }

    /// Calls one of a pod's [`peer_routes`](super::peer_routes).
    pub async fn ask(&self, pod: &str, request: Request) -> Result<Response> {
        Ok(self.send(&self.living(pod)?, request).await?.0)
    }

    /// Passes a client's call on, with its streams and its upgrade.
    pub(super) async fn forward(
        &self,
        pod: &str,
        mut request: Request,
        hops: u16,
    ) -> Result<Response, Failure> {
        let outer = relay::prepare(&mut request);
        let headers = request.headers_mut();
        headers.insert(HOPS, hops.into());
        headers.remove(header::EXPECT);
        let (mut response, lost) = self.send(&self.living(pod)?, request).await?;
        relay::finish(outer, &mut response, lost);
        response.extensions_mut().insert(Forwarded);
        Ok(response)
    }

    /// A pod's JSON answer to `request`, if it comes soon. A pod that seems down is asked too.
    pub(super) async fn json<T: DeserializeOwned>(
        &self,
        of: &Member,
        request: Request,
    ) -> Result<T> {
        let failed = |how: &str| Failure::of(&of.name, how, true).error;
        let read = async {
            let (response, _) = self.send(of, request).await?;
            let status = response.status();
            let body = axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES).await;
            let body = body.ok().filter(|_| status.is_success());
            let answer = body.and_then(|it| serde_json::from_slice(&it).ok());
            answer.ok_or_else(|| failed(&format!("answered with {status}")))
        };
        timeout(PATIENCE, read).await.map_err(|_| failed("did not answer"))?
    }

    pub async fn fetch<T: DeserializeOwned>(&self, of: &Member, path: &str) -> Result<T> {
        let request = Request::get(path).body(Body::empty());
        self.json(of, request.map_err(|cause| Error::of_host("ask a pod", cause))?).await
    }

    /// The other pods that are alive, each with its answer to `path`.
    pub async fn fetch_all<T: DeserializeOwned>(&self, path: &str) -> Vec<(Member, Result<T>)> {
        let others = self.members.alive().into_iter().filter(|it| it.name != self.pod);
        let ask = async |member: Member| {
            let answer = self.fetch(&member, path).await;
            (member, answer)
        };
        join_all(others.map(ask)).await
    }

    /// What `tenant` has on the others right now. The Lease speaks for one that does not answer.
    pub async fn ask_shares(&self, tenant: &str) -> Share {
        let answers = self.fetch_all(&format!("/peer/shares/{tenant}")).await;
        answers.into_iter().map(|(pod, share)| share.unwrap_or(pod.notice.share(tenant))).sum()
    }
}
