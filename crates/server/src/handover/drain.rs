//! Hands a stopping pod's sandboxes, logs and usage to the others.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_fleet::Standing;
use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Handover, TRANSFERS};
use crate::error::{Kind, Result};
use crate::manager::{Manager, Parcel, Sandbox, blocking};

/// How long a sandbox is left to finish what a client waits for, at most.
const GRACE: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);

/// Call once the pod is marked as draining, while it still serves. Says whether nothing of the
/// fleet's is left on it.
pub async fn drain(manager: &Manager) -> bool {
    let Some(this) = manager.handover.get() else { return false };
    let (start, time) = (Instant::now(), this.fleet.drain_time);
    let (places, grace) = (Semaphore::new(TRANSFERS), start + GRACE.min(time / 4));
    let sandboxes = async {
        // One that was being made or adopted turns up in a later round.
        let mut tried = std::collections::HashSet::new();
        loop {
            let mut new = manager.all();
            new.retain(|it| tried.insert(it.id().to_owned()));
            if new.is_empty() {
                break;
            }
            join_all(new.iter().map(|it| this.see_off(it, &places, grace))).await;
        }
    };
    if this.store.is_some() {
        _ = timeout_at(start + time - time / 10, sandboxes).await;
    }

    let rest = async {
        let (usage, logs, claims) =
            tokio::join!(this.pass_usage(), this.store_logs(), this.bury_all());
        [usage, logs.map(drop), claims]
    };
    let errors = match timeout_at(start + time, rest).await {
        Ok(done) => done.into_iter().filter_map(|it| Some(it.err()?.message)).collect(),
        Err(_) => vec!["--drain-time ran out before usage and logs were passed on".to_owned()],
    };
    let left = manager.all();
    left.iter().for_each(|it| it.announce("left_on_volume"));
    let millis = start.elapsed().as_millis() as u64;
    manager.log.write("drained", json!({"ms": millis, "left": left.len(), "errors": errors}));
    left.is_empty() && errors.is_empty() && manager.all_snapshots().is_ok_and(|it| it.is_empty())
}

impl Handover {
    fn other_takers(&self, id: &str) -> Vec<String> {
        self.takers(id).into_iter().filter(|it| *it != self.fleet.pod).collect()
    }

    /// Tries until it has gone, or no pod will have it.
    async fn see_off(self: &Arc<Self>, sandbox: &Arc<Sandbox>, places: &Semaphore, grace: Instant) {
        let stays = || self.manager.find(sandbox.id()).is_some();
        while stays() && !self.other_takers(sandbox.id()).is_empty() {
            if Instant::now() < grace && !sandbox.read(|it| it.paused) && sandbox.is_in_use() {
                sleep(LOOK).await;
                continue;
            }
            let place = places.acquire().await;
            let sent = self.send_away(sandbox).await;
            drop(place);
            if let (Err(error), true) = (sent, stays()) {
                self.complain("not_handed_over", Some(sandbox.id()), &error);
                // One that is stored stays released, for a pod that can take it later.
                if !sandbox.read(|it| it.travel.is_stored()) {
                    _ = sandbox.run(|it| it.go_on()).await;
                }
                if error.kind == Kind::Refused {
                    break;
                }
                sleep(RETRY).await;
            }
        }
    }

    /// Its copy here goes only once the claim shows that another pod has it.
    async fn send_away(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (id, own) = (sandbox.id(), sandbox.clone());
        let hold = move |this: &Self, _: &str| this.hold(&own);
        // Without the API server there is no use in stopping it.
        if self.with(&self.calls, id, hold.clone()).await?.is_none() {
            return Ok(());
        }
        let (_leaving, own) = (sandbox.leaving.write().await, sandbox.clone());
        let release = move |this: &Self, _: &str| {
            own.suspend().and_then(|()| this.offer(&own, Standing::Released))
        };
        let placed = match self.with(&self.transfers, id, release).await? {
            true => self.place(id).await.map(drop),
            false => Ok(()),
        };
        match self.with(&self.calls, id, hold).await? {
            None => Ok(()),
            Some(_) => placed.and(Kind::Unavailable.fail("it has changed meanwhile")),
        }
    }

    /// Has another pod adopt a free sandbox, and says which has it. It is a refusal if all refuse.
    pub(super) async fn place(&self, id: &str) -> Result<Option<String>> {
        let mut failure = Kind::Refused.because("there is no other pod");
        for pod in self.other_takers(id) {
            match self.ask_to_adopt(&pod, id).await {
                Ok(holder) => return Ok(holder),
                Err(error) if failure.kind == Kind::Refused => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// The fleet's usage is the sum of its pods', and this one may never come back.
    async fn pass_usage(&self) -> Result<()> {
        let mut passed = Kind::Unavailable.fail("no pod takes this one's usage");
        'pods: for pod in self.other_takers(&self.fleet.pod) {
            // A parcel for a pod that does not answer would count nowhere until it does.
            passed = self.greet(&pod).await;
            if passed.is_err() {
                continue;
            }
            loop {
                let (manager, to) = (self.manager.clone(), pod.clone());
                let Some(parcel) = blocking(move || manager.pack_usage(&to)).await? else { break };
                if !self.send_parcel(parcel).await? {
                    passed = Kind::Unavailable.fail(format!("{pod} takes no usage"));
                    continue 'pods;
                }
            }
            break;
        }
        passed.and(self.resend_parcels().await)
    }

    async fn send_parcel(&self, parcel: Parcel) -> Result<bool> {
        let (was_taken, manager) = (self.deliver(&parcel).await?, self.manager.clone());
        blocking(move || manager.close_parcel(&parcel, was_taken).map(|()| was_taken)).await
    }

    pub(super) async fn resend_parcels(&self) -> Result<()> {
        for parcel in self.manager.open_parcels()? {
            self.send_parcel(parcel).await?;
        }
        Ok(())
    }
}
