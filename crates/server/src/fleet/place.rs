//! Chooses the pod for a new sandbox.

use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use bulkhead_fleet::{Load, Member, Phase};
use ring::digest::{SHA256, digest};

use super::Fleet;
use crate::db::random;
use crate::error::{Kind, Result};
use crate::http::{Shared, whole_body};
use crate::manager::{Caller, lock};

/// A pod with more of its memory in use gets nothing new.
const FULL: f32 = 0.9;
/// Below this, its memory says nothing of how full it is.
const EMPTY: f32 = 0.5;
/// Pods that are tried for one call.
const MAX_TRIES: usize = 8;

fn fullness(load: Load) -> f32 {
    let by_count = load.sandboxes as f32 / load.max_sandboxes.max(1) as f32;
    by_count.max(if load.memory > EMPTY { load.memory } else { 0.0 })
}

/// Puts pods in the order of trying them, the same for the same `seed`.
///
/// Loads are up to two seconds old. If every pod chose the emptiest, they would all crowd it. So
/// only two others compete with `own`, which wins a tie since it saves a hop.
fn rank(pods: &mut Vec<(String, Load)>, seed: &[u8], own: Option<&str>) {
    pods.retain(|(_, load)| load.memory < FULL && load.max_sandboxes > 0);
    let draw = |pod: &str| digest(&SHA256, &[pod.as_bytes(), seed].concat());
    pods.sort_by_cached_key(|(pod, _)| (Some(&**pod) != own, draw(pod).as_ref().to_vec()));
    // The first for a key stays first: the sandbox that filled it may be this very one.
    let fixed = usize::from(own.is_none()).min(pods.len());
    pods[fixed..].sort_by_key(|(_, load)| load.sandboxes >= load.max_sandboxes);
    if own.is_some() {
        let first = pods.len().min(3);
        pods[..first].sort_by(|(_, a), (_, b)| fullness(*a).total_cmp(&fullness(*b)));
    }
}

impl Fleet {
    /// The pods that take new sandboxes, with the load that each is thought to have.
    fn open_pods(&self, manager: &Shared) -> Vec<(String, Load)> {
        let with_load = |pod: Member| {
            let mut load = pod.notice.load;
            if pod.name == self.pod {
                self.check_ready().ok()?;
                load.sandboxes = manager.count();
            } else {
                let peer = self.peer(&pod).ok().filter(|_| pod.notice.phase == Phase::Ready)?;
                load.sandboxes += peer.placed.load(Relaxed);
            }
            Some((pod.name, load))
        };
        self.members.alive().into_iter().filter_map(with_load).collect()
    }

    /// Tries pods until one has room. A call with an idempotency key tries them in an order that
    /// the key fixes, so a second try finds the pod that remembers the first.
    pub(super) async fn place(
        &self,
        manager: &Shared,
        request: Request,
        next: Next,
    ) -> Result<Response> {
        let (mut parts, body) = request.into_parts();
        Caller::from_request_parts(&mut parts, manager).await?;
        let (body, mut pods) = (whole_body(body).await?, self.open_pods(manager));
        match parts.headers.get("idempotency-key") {
            Some(key) => rank(&mut pods, key.as_bytes(), None),
            None => rank(&mut pods, &random::<8>()?, Some(&self.pod)),
        }
        let mut outcome = Kind::Unavailable.fail("no pod has room for another sandbox");
        for (pod, _) in pods.iter().take(MAX_TRIES) {
            let request = Request::from_parts(parts.clone(), Body::from(body.clone()));
            let response = if *pod == self.pod {
                next.clone().run(request).await
            } else {
                lock(&self.peers).get(pod).map(|it| it.placed.fetch_add(1, Relaxed));
                match self.forward(pod, request, 1).await {
                    Ok(response) => response,
                    Err(failure) if failure.was_sent => return Err(failure.error),
                    Err(_) => continue,
                }
            };
            if response.status() != StatusCode::SERVICE_UNAVAILABLE {
                return Ok(response);
            }
            outcome = Ok(response);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emptiest_goes_first_and_a_pod_short_of_memory_gets_nothing() {
        let order = |loads: [(usize, f32); 3]| {
            let load = |(sandboxes, memory)| Load { sandboxes, max_sandboxes: 100, memory };
            let mut pods =
                ["own", "b", "c"].map(String::from).into_iter().zip(loads.map(load)).collect();
            rank(&mut pods, b"seed", Some("own"));
            pods.into_iter().map(|(pod, _)| pod).collect::<Vec<_>>()
        };
        assert_eq!(order([(5, 0.1), (9, 0.1), (1, 0.4)]), ["c", "own", "b"]);
        assert_eq!(order([(5, 0.1), (5, 0.1), (6, 0.1)]), ["own", "b", "c"]);
        assert_eq!(order([(0, 0.8), (70, 0.1), (0, 0.95)]), ["b", "own"]);
    }
}
