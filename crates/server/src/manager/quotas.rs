//! Keeps tenants within their quotas, on this server and across its fleet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bulkhead_fleet::Share;
use tokio::runtime::Handle;

use super::{Caller, Manager, Tenant, lock};
use crate::error::{Kind, Result};
use crate::tokens::Quotas;

/// With room for fewer sandboxes than this, the Leases are too old to go by, and pods are asked.
const MARGIN: u32 = 256;

/// A tenant that is near its quota makes one sandbox at a time on each pod.
pub type Turns = Mutex<HashMap<String, Arc<Mutex<()>>>>;

impl Tenant {
    fn share(&self) -> Share {
        let memory = self.memory.try_into().unwrap_or(u64::MAX);
        Share { sandboxes: self.count, memory, cpu_seconds: self.cpu_seconds as u64 }
    }
}

/// `count` more sandboxes, each with this memory limit.
fn more(count: u32, memory: u64) -> Share {
    Share { sandboxes: count, memory: memory.saturating_mul(count.into()), cpu_seconds: 0 }
}

fn check(quotas: &Quotas, total: Share) -> Result<()> {
    if total.sandboxes > quotas.sandboxes {
        let most = quotas.sandboxes;
        return Kind::Quota.fail(format!("this tenant may have {most} sandboxes; remove one"));
    }
    match quotas.memory_bytes {
        Some(most) if total.memory > most => Kind::Quota.fail(format!(
            "this tenant's sandboxes may have {} of memory in all; ask for less, or remove one",
            bulkhead_plan::text::size(most)
        )),
        _ => Ok(()),
    }
}

impl Manager {
    /// Its sandboxes, with those that are still being made.
    pub fn count(&self) -> usize {
        self.table().count
    }

    /// What `tenant` has here.
    pub fn share(&self, tenant: &str) -> Share {
        self.table().tenants.get(tenant).map(Tenant::share).unwrap_or_default()
    }

    pub fn shares(&self) -> Vec<(String, Share)> {
        self.table().tenants.iter().map(|(name, it)| (name.clone(), it.share())).collect()
    }

    /// Whether it has never had a sandbox.
    pub fn is_unused(&self) -> bool {
        self.table().tenants.is_empty()
    }

    /// Counts a new sandbox in, if there is room for it. It blocks.
    ///
    /// A pod counts it in before it asks the others, so two pods cannot both take the last place.
    pub(super) fn reserve(&self, caller: &Caller, memory: u64) -> Result<()> {
        let (quotas, tenant) = (&caller.token().terms.quotas, caller.tenant());
        let is_near = |elsewhere: Share| {
            check(quotas, elsewhere + self.share(tenant) + more(MARGIN, memory)).is_err()
        };
        let fleet = self.fleet.as_ref();
        let Some(fleet) = fleet.filter(|it| is_near(it.members.share_elsewhere(tenant))) else {
            return self.reserve_here(caller, memory);
        };
        let turn = lock(&self.turns).entry(tenant.into()).or_default().clone();
        let _turn = lock(&turn);
        self.reserve_here(caller, memory)?;
        let elsewhere = Handle::current().block_on(fleet.ask_shares(tenant));
        let fits = check(quotas, elsewhere + self.share(tenant));
        fits.inspect_err(|_| self.table().count_out(tenant, memory))
    }

    fn reserve_here(&self, caller: &Caller, memory: u64) -> Result<()> {
        let mut table = self.table();
        let own = table.tenants.get(caller.tenant()).map(Tenant::share).unwrap_or_default();
        check(&caller.token().terms.quotas, own + more(1, memory))?;
        let drains = self.fleet.as_ref().is_some_and(|it| it.is_draining());
        if table.count >= self.settings.max_sandboxes || self.stopping.is_cancelled() || drains {
            return Kind::Unavailable.fail("the server has no room for another sandbox");
        }
        table.count_in(caller.tenant(), memory);
        Ok(())
    }

    pub(super) fn check_cpu_quota(&self, caller: &Caller) -> Result<()> {
        let Some(most) = caller.token().terms.quotas.cpu_seconds else { return Ok(()) };
        let elsewhere = self.fleet.as_ref().map(|it| it.members.share_elsewhere(caller.tenant()));
        match (self.share(caller.tenant()) + elsewhere.unwrap_or_default()).cpu_seconds {
            used if used < most => Ok(()),
            _ => Kind::Quota.fail(format!("this tenant has used its {most} seconds of CPU time")),
        }
    }
}
