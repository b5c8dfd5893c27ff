//! A fleet's snapshots. With a store, the bucket says which there are, and without one each pod
//! does for its own.
//!
//! A pod's copy of one has the random name of its files, and is reached only through a fresh answer
//! to what a name means. So it is never used after a removal or a replacement.

use std::sync::Arc;

use bulkhead_plan::check_name;
use futures_util::{StreamExt, TryStreamExt, stream};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::Handover;
use crate::db::{self, now_ms};
use crate::error::{Kind, Result};
use crate::manager::{Access, Listing, Snapshot, blocking, snapshots};

/// How long a copy is kept that nothing has used.
const KEPT_MS: i64 = 3_600_000;
/// Records that one list reads at once.
const READS: usize = 8;

/// A snapshot, as the bucket and the pods tell of it.
#[derive(Serialize, Deserialize)]
pub struct Told {
    files: String,
    #[serde(flatten)]
    snapshot: Snapshot,
}

impl Told {
    pub fn of(snapshot: Snapshot) -> Self {
        Self { files: snapshot.stored.clone(), snapshot }
    }

    pub fn heard(self, pod: Option<&str>) -> Snapshot {
        Snapshot { stored: self.files, pod: pod.map(Into::into), ..self.snapshot }
    }
}

fn names(tenant: &str) -> String {
    format!("snapshots/{tenant}/names")
}

fn files(tenant: &str, stored: &str) -> String {
    format!("snapshots/{tenant}/files/{stored}")
}

impl Handover {
    /// Does `work` for a tenant, where it may block.
    async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        tenant: &str,
        work: impl FnOnce(&Self, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let place = self.calls.clone().acquire_owned().await;
        let (this, tenant) = (self.clone(), tenant.to_owned());
        blocking(move || work(&this, &tenant).inspect(|_| drop(place))).await
    }

    fn read_snapshot(&self, tenant: &str, name: &str) -> Result<Option<Snapshot>> {
        let told = self.store()?.get::<Told>(&format!("{}/{name}", names(tenant)))?;
        Ok(told.map(|it| it.heard(None)))
    }

    async fn stored_snapshot(
        self: &Arc<Self>,
        tenant: &str,
        name: String,
    ) -> Result<Option<Snapshot>> {
        match check_name(&name) {
            Ok(()) => {
                self.call(tenant, move |this, tenant| this.read_snapshot(tenant, &name)).await
            }
            Err(_) => Ok(None),
        }
    }

    async fn stored_names(self: &Arc<Self>, tenant: &str) -> Result<Vec<String>> {
        self.call(tenant, |this, tenant| this.store()?.list(&names(tenant))).await
    }

    /// Oldest first. Two pods may each have taken one name, which is then the newer one's.
    pub async fn snapshots(self: &Arc<Self>, tenant: &str) -> Result<Listing> {
        let mut all = match self.store {
            None => self.ask_for_snapshots(tenant).await?,
            Some(_) => {
                let names = stream::iter(self.stored_names(tenant).await?);
                let records = names.map(|name| self.stored_snapshot(tenant, name)).buffered(READS);
                let records: Vec<_> = records.try_collect().await?;
                Listing {
                    snapshots: records.into_iter().flatten().collect(),
                    unanswered: Default::default(),
                }
            }
        };
        all.snapshots.sort_by(|a, b| (&a.name, b.created_ms).cmp(&(&b.name, a.created_ms)));
        all.snapshots.dedup_by(|a, b| a.name == b.name);
        all.snapshots.sort_by_key(|it| it.created_ms);
        Ok(all)
    }

    pub async fn snapshot(self: &Arc<Self>, tenant: &str, name: &str) -> Result<Snapshot> {
        let missing = || snapshots::missing(name);
        if self.store.is_some() {
            return self.stored_snapshot(tenant, name.into()).await?.ok_or_else(missing);
        }
        let Listing { snapshots, unanswered } = self.snapshots(tenant).await?;
        snapshots.into_iter().find(|it| it.name == name).ok_or_else(|| match &unanswered.0[..] {
            [] => missing(),
            pods => Kind::Unavailable.because(format!(
                "{}, unless on {}, which did not answer",
                missing(),
                pods.join(" or ")
            )),
        })
    }

    /// Makes sure that its files are in this pod's store.
    pub async fn fetch(self: &Arc<Self>, tenant: &str, snapshot: &Snapshot) -> Result<()> {
        if snapshot.pod.as_ref() == Some(&self.fleet.pod) {
            return Ok(());
        }
        let (tenant, snapshot) = (tenant.to_owned(), snapshot.clone());
        self.with(&self.calls, &snapshot.stored.clone(), move |this, stored| {
            this.note_copy(&tenant, &snapshot, false)?;
            match &snapshot.pod {
                _ if this.manager.has_snapshot(stored) => Ok(()),
                Some(pod) => this.download_snapshot(pod, stored),
                None => {
                    this.store()?.get_files(&files(&tenant, stored), &this.manager.home, stored)
                }
            }
        })
        .await
    }

    /// The note comes first, so that whatever a kill leaves is cleared up.
    fn note_copy(&self, tenant: &str, of: &Snapshot, own: bool) -> Result<()> {
        let note = "INSERT INTO snapshot_copies VALUES (?1, ?2, ?3, ?4, ?5) \
                    ON CONFLICT DO UPDATE SET used_ms = ?5";
        Ok(_ = self
            .manager
            .db
            .lock()
            .execute(note, params![of.stored, tenant, of.name, own, now_ms()])?)
    }

    fn drop_copy(&self, stored: &str) -> Result<()> {
        self.manager.delete_snapshot(stored)?;
        Ok(_ = self
            .manager
            .db
            .lock()
            .execute("DELETE FROM snapshot_copies WHERE stored = ?1", [stored])?)
    }

    /// Removes the files `stored`, here and in the bucket, unless `name` still means them.
    fn drop_unnamed(&self, tenant: &str, name: &str, stored: &str) -> Result<()> {
        if self.read_snapshot(tenant, name)?.is_none_or(|it| it.stored != stored) {
            self.store()?.delete(&files(tenant, stored))?;
            self.drop_copy(stored)?;
        }
        Ok(())
    }

    /// Puts a local snapshot in the bucket. Says `false` if its name is taken, unless it may
    /// `replace` that one.
    fn publish(&self, tenant: &str, new: &Snapshot, replace: bool) -> Result<bool> {
        let store = self.store()?;
        store.put_files(&files(tenant, &new.stored), &self.manager.home, &new.stored)?;
        let old = if replace { self.read_snapshot(tenant, &new.name)? } else { None };
        let name = format!("{}/{}", names(tenant), new.name);
        // A write that was repeated after a lost answer meets its own object.
        if !store.put(&name, &Told::of(new.clone()), replace)? {
            return Ok(self
                .read_snapshot(tenant, &new.name)?
                .is_some_and(|it| it.stored == new.stored));
        }
        old.inspect(|old| _ = self.drop_unnamed(tenant, &old.name, &old.stored));
        Ok(true)
    }

    /// Takes a snapshot. With a store, it exists once the bucket has it.
    pub async fn take_snapshot(
        self: &Arc<Self>,
        of: &Access,
        new: Snapshot,
        replace: bool,
    ) -> Result<Snapshot> {
        let tenant = of.caller.tenant().to_owned();
        let taken = match self.store {
            Some(_) => self.stored_names(&tenant).await?,
            None => {
                self.snapshots(&tenant).await?.snapshots.into_iter().map(|it| it.name).collect()
            }
        };
        snapshots::check_quota(&of.caller, taken.len())?;
        let is_taken = taken.contains(&new.name);
        if is_taken && !replace {
            return Err(snapshots::taken(&new.name));
        }
        if self.store.is_none() {
            let new = of.snapshot_here(new, replace).await?;
            if is_taken {
                self.ask_to_remove(&tenant, &new.name, Some(&self.fleet.pod)).await?;
            }
            return Ok(new);
        }
        let sandbox = of.sandbox.clone();
        self.with(&self.calls, &new.stored.clone(), move |this, stored| {
            this.note_copy(&tenant, &new, true)?;
            let published =
                sandbox.capture(stored).and_then(|()| this.publish(&tenant, &new, replace));
            if !matches!(published, Ok(true)) {
                _ = this.drop_unnamed(&tenant, &new.name, stored);
            }
            if published? { Ok(new) } else { Err(snapshots::taken(&new.name)) }
        })
        .await
    }

    pub async fn remove_snapshot(self: &Arc<Self>, tenant: &str, name: &str) -> Result<()> {
        let stored = match self.snapshot(tenant, name).await {
            Ok(found) => Some(found.stored),
            // One whose record cannot be read would otherwise spoil the tenant's list for good.
            Err(error) if self.store.is_some() && error.kind == Kind::Refused => None,
            Err(error) => return Err(error),
        };
        if self.store.is_none() {
            self.ask_to_remove(tenant, name, None).await?;
        }
        let name = name.to_owned();
        self.call(tenant, move |this, tenant| match &this.store {
            None => stored.map_or(Ok(()), |it| this.drop_copy(&it)),
            Some(store) => {
                store.delete(&format!("{}/{name}", names(tenant)))?;
                Ok(_ = stored.map(|it| this.drop_unnamed(tenant, &name, &it)))
            }
        })
        .await
    }

    /// Drops old copies, and stores the snapshots that this pod took while it had no store.
    pub(super) async fn tidy_snapshots(self: &Arc<Self>) -> Result<()> {
        let local = if self.store.is_some() { self.manager.all_snapshots()? } else { Vec::new() };
        for (tenant, mut snapshot) in local {
            self.with(&self.calls, &snapshot.stored.clone(), move |this, stored| {
                if this.manager.has_snapshot(stored) {
                    // Another pod may have had one of that name.
                    while !this.publish(&tenant, &snapshot, false)? {
                        snapshot.name = db::new_id()?;
                    }
                    this.note_copy(&tenant, &snapshot, true)?;
                }
                this.manager.forget_snapshot(stored)
            })
            .await?;
        }
        let old = "SELECT stored, tenant, name, own FROM snapshot_copies WHERE used_ms < ?1";
        let copies: Vec<(String, String, String, bool)> = {
            let db = self.manager.db.lock();
            let mut query = db.prepare(old)?;
            query
                .query_map([now_ms() - KEPT_MS], |row| row.try_into())?
                .collect::<Result<_, _>>()?
        };
        // The first copy stays while it has its name, since only it has a microVM's memory.
        for (stored, tenant, name, own) in copies {
            self.with(&self.calls, &stored, move |this, stored| match (own, &this.store) {
                (true, Some(_)) => this.drop_unnamed(&tenant, &name, stored),
                _ => this.drop_copy(stored),
            })
            .await?;
        }
        Ok(())
    }
}
