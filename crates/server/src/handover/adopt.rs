//! Takes in a stored sandbox whose pod has released it, or is dead.

use std::sync::Arc;

use bulkhead_fleet::{Claim, Phase, Standing};
use ring::digest::{SHA256, digest};

use super::offer::{TRIES, contested};
use super::{Handover, object, spare};
use crate::db;
use crate::error::{Kind, Result};
use crate::manager::{Manager, Passport};

/// For a sandbox that is not here: the pod that has its claim. One that no living pod has is
/// adopted first, here if that can be.
pub async fn holder(manager: &Manager, id: &str) -> Result<Option<String>> {
    let Some(this) = manager.handover.get() else { return Ok(None) };
    let Some(claim) = this.claims.known().get(id).cloned() else { return Ok(None) };
    if !this.is_free(&claim) {
        return Ok(Some(claim.holder));
    }
    let adopted = match this.adopt(id).await {
        Err(error) if error.kind == Kind::Refused => this.place(id).await.map_err(|_| error),
        adopted => adopted,
    };
    adopted.map_err(|error| {
        let why = format!("the sandbox is stored, and no pod has taken it up yet: {error}");
        Kind::Unavailable.because(why)
    })
}

impl Handover {
    /// Whether another pod seems to have its claim.
    pub fn is_elsewhere(&self, id: &str) -> bool {
        self.claims.known().get(id).is_some_and(|it| it.holder != self.fleet.pod)
    }

    /// Whether a pod that has not got the sandbox may take it.
    pub(super) fn is_free(&self, claim: &Claim) -> bool {
        match claim.standing {
            Standing::Running => false,
            Standing::Paused => {
                claim.holder == self.fleet.pod || !self.fleet.members.is_alive(&claim.holder)
            }
            Standing::Released => true,
        }
    }

    /// The pods that could take the sandbox `id`, in an order on which all agree.
    pub(super) fn takers(&self, id: &str) -> Vec<String> {
        let mut pods = self.fleet.members.alive();
        pods.retain(|it| it.notice.phase == Phase::Ready);
        pods.sort_by_cached_key(|it| {
            let is_full = it.notice.load.sandboxes >= it.notice.load.max_sandboxes;
            (is_full, digest(&SHA256, format!("{} {id}", it.name).as_bytes()).as_ref().to_vec())
        });
        pods.into_iter().map(|it| it.name).collect()
    }

    /// Adopts it if it is still free, and says who has it. A refusal is this pod's own.
    pub(super) async fn adopt(self: &Arc<Self>, id: &str) -> Result<Option<String>> {
        self.with(&self.transfers, id, |this, id| {
            let adopted = this.adopt_now(id);
            _ = this.manager.delete_snapshot(&spare(id));
            adopted
        })
        .await
    }

    fn adopt_now(&self, id: &str) -> Result<Option<String>> {
        let mut claim = None;
        for _ in 0..TRIES {
            if self.manager.find(id).is_some() {
                return Ok(Some(self.fleet.pod.clone()));
            }
            let now = claim.take().map_or_else(|| self.read_claim(id), Ok)?;
            let Some(free) = now.clone().filter(|it| self.is_free(it)) else {
                return Ok(now.map(|it| it.holder));
            };
            // Its objects go once it has changed hands, so a failure may only be a lost race.
            if let Err(error) = self.take(id, &free) {
                let now = self.read_claim(id)?;
                if now.as_ref().is_some_and(|it| self.is_free(it) && it.copy == free.copy) {
                    return Err(error);
                }
                claim = Some(now);
            }
        }
        contested()
    }

    /// The claim is written only once all has been read, since the last holder then discards what
    /// may be the only other copy.
    fn take(&self, id: &str, free: &Claim) -> Result<()> {
        let (manager, store) = (&self.manager, self.store()?);
        self.check_room()?;
        let name = object(id, free.copy, "passport");
        let missing = || Kind::Unavailable.because(format!("the store has lost {name}"));
        let mut passport: Passport = store.get(&name)?.ok_or_else(missing)?;
        let plan = manager.plan_for(id, &passport)?;
        let travel = &mut passport.record.travel;
        let files = object(id, travel.files.unwrap_or(free.copy), "files");
        store.get_files(&files, &manager.home, &spare(id))?;
        self.check_room()?;

        let mut own = free.clone();
        (own.holder, own.grip) = (self.fleet.pod.clone(), db::new_id()?);
        (own.standing, own.moves) = (Standing::Paused, own.moves + 1);
        let Some(mut own) = self.write_claim(id, own)? else { return Ok(()) };
        (travel.grip, travel.moves) = (Some(own.grip.clone()), own.moves);
        (travel.offered, travel.stored_at) = (true, Some(travel.changes));
        match manager.arrive(passport, plan, &spare(id)) {
            // If it cannot go on now, the next call or look tries again.
            Ok(sandbox) => Ok(_ = sandbox.go_on()),
            Err(error) => {
                (own.holder, own.grip) = (free.holder.clone(), free.grip.clone());
                (own.standing, own.moves) = (free.standing, free.moves);
                self.write_claim(id, own).and(Err(error))
            }
        }
    }

    fn check_room(&self) -> Result<()> {
        self.fleet.check_ready().map_err(|why| Kind::Refused.because(why.message))?;
        match self.manager.count() < self.manager.settings.max_sandboxes {
            true => Ok(()),
            false => Kind::Refused.fail("this pod has no room for it"),
        }
    }
}
