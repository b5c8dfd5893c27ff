//! Stores a paused sandbox, takes it back, and clears up after one that was removed.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_fleet::{Claim, Standing};
use bulkhead_runtime::kept::Kept;

use super::{Handover, object, spare};
use crate::db;
use crate::error::{Kind, Result};
use crate::manager::Sandbox;

/// How long a pause waits for its upload, which then goes on without it.
const PAUSE_PATIENCE: Duration = Duration::from_secs(20);
/// A claim that changes between a read and a write is read again.
pub const TRIES: usize = 4;

impl Handover {
    /// Stores one that a client has paused. If that fails, it is tried again later.
    pub async fn keep(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if self.store.is_none() {
            return;
        }
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let work = tokio::spawn(async move {
            let own = sandbox.clone();
            let offer = move |this: &Self, _: &str| this.offer(&own, Standing::Paused);
            let offered = this.with(&this.transfers, sandbox.id(), offer).await;
            _ = offered.inspect_err(|error| this.complain("not_stored", Some(sandbox.id()), error));
        });
        _ = tokio::time::timeout(PAUSE_PATIENCE, work).await;
    }

    /// Its claim, which is made if it has none. `None` if another pod has taken the sandbox, whose
    /// copy here is then discarded.
    pub(super) fn hold(&self, sandbox: &Sandbox) -> Result<Option<Claim>> {
        let (id, fresh) = (sandbox.id(), db::new_id()?);
        for _ in 0..TRIES {
            if !sandbox.is_listed() {
                return Ok(None);
            }
            let (grip, offered) =
                match sandbox.read(|it| (it.travel.grip.clone(), it.travel.offered)) {
                    (Some(grip), offered) => (grip, offered),
                    (None, _) => {
                        (sandbox.write(|it| it.travel.grip.insert(fresh.clone()).clone())?, false)
                    }
                };
            let own = match self.read_claim(id)? {
                Some(claim) if claim.grip == grip => return Ok(Some(claim)),
                // Nobody can take a new claim. So if one that was offered is missing, it was removed.
                None if !offered => Claim::new(&self.fleet.pod, &grip),
                // A power cut has undone the note of the grip.
                Some(mut claim) if !offered && self.is_own(&claim) => {
                    claim.grip = grip;
                    claim
                }
                _ => return sandbox.depart().map(|()| None),
            };
            if let Some(claim) = self.write_claim(id, own)? {
                return Ok(Some(claim));
            }
        }
        contested()
    }

    /// Brings its stored copy up to date, and gives its claim `standing`. Says `false` if it has
    /// changed meanwhile, or is not paused.
    pub(super) fn offer(&self, sandbox: &Sandbox, standing: Standing) -> Result<bool> {
        let (id, store) = (sandbox.id(), self.store()?);
        let Some(mut claim) = self.hold(sandbox)? else { return Ok(false) };
        let mut travel = sandbox.read(|it| it.travel.clone());
        let is_new = !travel.is_stored();
        if is_new {
            let Some(mut passport) = sandbox.pack(&spare(id))? else { return Ok(false) };
            claim.copy = claim.next_copy();
            if passport.record.travel.files.is_none() {
                let home = &self.manager.home;
                let put = store.put_files(&object(id, claim.copy, "files"), home, &spare(id));
                _ = home.store().remove_snapshot(&spare(id));
                passport.record.travel.files = Some(put.map(|()| claim.copy)?);
            }
            store.put(&object(id, claim.copy, "passport"), &passport, true)?;
            travel = passport.record.travel;
        } else if claim.standing == standing {
            return Ok(true);
        }
        let copy = claim.copy;
        (claim.holder, claim.standing) = (self.fleet.pod.clone(), standing);
        let offered = sandbox.offer(&travel, || Ok(self.write_claim(id, claim)?.is_some()))?;
        if offered && is_new {
            sandbox.announce("stored");
            // A later holder's generations are higher, so none of them is removed.
            let files = travel.files.map(|it| object(id, it, "files"));
            _ = self.delete_copies(id, copy, files);
        }
        Ok(offered)
    }

    /// Makes the claim one that no other pod can take. Says `false` if one has.
    pub fn take_back(&self, id: &str, grip: &str) -> Result<bool> {
        let unknown = |mut error: crate::Error| {
            error
                .message
                .insert_str(0, "the sandbox stays as it is, since another pod may have it: ");
            error
        };
        for _ in 0..TRIES {
            let claim = self.read_claim(id).map_err(unknown)?;
            let Some(mut claim) = claim.filter(|it| it.grip == grip) else { return Ok(false) };
            (claim.holder, claim.standing) = (self.fleet.pod.clone(), Standing::Running);
            if self.write_claim(id, claim).map_err(unknown)?.is_some() {
                return Ok(true);
            }
        }
        contested()
    }

    /// Whether it is this pod's, and no other can take it.
    pub(super) fn is_own(&self, claim: &Claim) -> bool {
        claim.standing == Standing::Running && claim.holder == self.fleet.pod
    }

    /// Deletes the objects and then the claim of a sandbox that this pod had, and has no more.
    pub(super) fn bury(&self, id: &str) -> Result<()> {
        let Some(claim) = self.read_claim(id)?.filter(|it| self.is_own(it)) else { return Ok(()) };
        if Kept::at(id, &self.manager.settings.options)?.exists() {
            return Kind::Refused.fail("its files are here, but not its record");
        }
        self.delete_copies(id, u64::MAX, None)?;
        self.ask(id, |claims, id| async move { claims.delete(&id, claim).await })
    }

    fn delete_copies(&self, id: &str, below: u64, except: Option<String>) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        for name in store.list(&format!("sandboxes/{id}"))? {
            let parts = name.split_once('.').and_then(|(it, part)| Some((it.parse().ok()?, part)));
            let old = parts.filter(|it| it.0 < below).map(|(it, part)| object(id, it, part));
            old.filter(|it| Some(it) != except.as_ref()).map(|it| store.delete(&it)).transpose()?;
        }
        Ok(())
    }
}

pub fn contested<T>() -> Result<T> {
    Kind::Unavailable.fail("the sandbox's claim keeps changing; try again")
}
