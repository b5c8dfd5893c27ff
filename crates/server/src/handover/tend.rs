//! Does in the background what no call has asked for, or what an outage has put off.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_fleet::{Claim, Standing};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{Handover, SPARE, TRANSFERS};
use crate::error::{Kind, Result};
use crate::manager::Sandbox;

const TICK: Duration = Duration::from_millis(500);
/// How long each pod leaves a free sandbox to the one that is ranked before it.
const PRECEDENCE: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Work that is repeated takes one part in this of the time, at most.
const REST: u32 = 20;
const TIDY: Duration = Duration::from_secs(3);
/// Copies of snapshots are looked at once in this many rounds of that.
const SELDOM: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Chore {
    /// It is here, and its claim seems to be missing or another pod's.
    Check,
    GoOn,
    Store,
    Adopt,
    Bury,
}

impl Handover {
    fn chore(&self, sandbox: &Sandbox, claim: Option<&Claim>) -> Option<Chore> {
        sandbox.read(|record| {
            let travel = &record.travel;
            let is_stored =
                travel.is_stored() && claim.is_some_and(|it| it.standing == Standing::Paused);
            if travel.grip.is_some() && claim.map(|it| &it.grip) != travel.grip.as_ref() {
                Some(Chore::Check)
            } else if !record.paused || self.fleet.is_draining() {
                None
            } else if travel.goes_on {
                Some(Chore::GoOn)
            } else {
                (!is_stored && self.store.is_some()).then_some(Chore::Store)
            }
        })
    }

    fn own_chores(&self) -> impl Iterator<Item = (String, Chore)> {
        self.manager.all().into_iter().filter(|it| !it.is_leaving()).filter_map(|sandbox| {
            let claim = self.claims.known().get(sandbox.id()).cloned();
            Some((sandbox.id().into(), self.chore(&sandbox, claim.as_ref())?))
        })
    }

    fn chores(&self) -> Vec<(String, Chore)> {
        let adopts = self.store.is_some() && self.fleet.check_ready().is_ok();
        let others = self.fleet.members.alive().into_iter().map(|it| it.name);
        let others: HashSet<_> = others.filter(|it| *it != self.fleet.pod).collect();
        let chore = |(id, claim): (&String, &Claim)| match claim.standing {
            Standing::Running => self.is_own(claim).then(|| (id.clone(), Chore::Bury)),
            // Most are these, and calls wait for the lock meanwhile.
            Standing::Paused if others.contains(&claim.holder) => None,
            _ => (adopts && self.is_free(claim)).then(|| (id.clone(), Chore::Adopt)),
        };
        let mut chores: Vec<_> = self.claims.known().iter().filter_map(chore).collect();
        chores.retain(|(id, _)| self.manager.find(id).is_none());
        chores.extend(self.own_chores());
        chores
    }

    async fn attend(self: &Arc<Self>, id: &str, chore: Chore) -> Result<()> {
        if chore == Chore::Adopt {
            return self.adopt(id).await.map(drop);
        }
        let places = if chore == Chore::Store { &self.transfers } else { &self.calls };
        self.with(places, id, move |this, id| match (this.manager.find(id), chore) {
            (None, Chore::Bury) => this.bury(id),
            (Some(sandbox), Chore::Check) => this.hold(&sandbox).map(drop),
            (Some(sandbox), Chore::GoOn) => sandbox.go_on(),
            (Some(sandbox), Chore::Store) if !this.fleet.is_draining() => {
                this.offer(&sandbox, Standing::Paused).map(drop)
            }
            _ => Ok(()),
        })
        .await
    }

    pub(super) async fn discard_taken(self: &Arc<Self>) {
        // What a killed server was sending or receiving.
        let store = self.manager.home.store();
        for name in store.snapshot_names().iter().flatten().filter(|it| it.starts_with(SPARE)) {
            _ = store.remove_snapshot(name);
        }
        _ = self.do_all(Chore::Check).await;
    }

    pub(super) async fn bury_all(self: &Arc<Self>) -> Result<()> {
        self.do_all(Chore::Bury).await
    }

    async fn do_all(self: &Arc<Self>, kind: Chore) -> Result<()> {
        let ids: Vec<_> =
            self.chores().into_iter().filter_map(|(id, it)| (it == kind).then_some(id)).collect();
        join_all(ids.iter().map(|id| self.attend(id, kind))).await.into_iter().collect()
    }

    /// Runs until the server stops.
    pub(super) async fn tend(self: Arc<Self>) {
        // For each chore: when it is next begun, unless it is being done, and its last wait.
        let mut agenda: HashMap<(String, Chore), (Option<Instant>, Duration)> = HashMap::new();
        let (mut work, mut next_look) = (JoinSet::new(), Instant::now());
        let mut due = Vec::new();
        while !self.manager.stopping.is_cancelled() {
            let now = Instant::now();
            if next_look <= now {
                let mut old = std::mem::take(&mut agenda);
                for chore in self.chores() {
                    let entry = old
                        .remove(&chore)
                        .unwrap_or_else(|| (Some(now + self.deference(&chore)), TICK));
                    agenda.insert(chore, entry);
                }
                agenda.extend(old.into_iter().filter(|(_, it)| it.0.is_none()));
                let is_due = |it: &(_, &(Option<Instant>, _))| it.1.0.is_some_and(|at| at <= now);
                due = agenda.iter().filter(is_due).map(|it| it.0.clone()).collect();
                next_look = now + TICK.max(now.elapsed() * REST);
            }
            // Half of the places are left to what clients wait for.
            while work.len() < TRANSFERS / 2
                && let Some(chore) = due.pop()
            {
                agenda.entry(chore.clone()).and_modify(|it| it.0 = None);
                let this = self.clone();
                work.spawn(async move { (this.attend(&chore.0, chore.1).await, chore, now) });
            }
            tokio::select! {
                () = tokio::time::sleep_until(next_look) => {}
                Some(Ok((done, chore, start))) = work.join_next() => {
                    let wait = agenda.remove(&chore).map_or(TICK, |it| (it.1 * 2).min(LONGEST_WAIT));
                    if let Err(error) = done {
                        self.complain("handover_failed", Some(&chore.0), &error);
                        // One that can never be stored must not keep the pod busy.
                        let rest = start.elapsed() * if error.kind == Kind::Refused { REST } else { 0 };
                        agenda.insert(chore, (Some(Instant::now() + wait.max(rest)), wait));
                    }
                }
            }
        }
    }

    fn deference(&self, (id, chore): &(String, Chore)) -> Duration {
        let rank = || self.takers(id).iter().take_while(|it| **it != self.fleet.pod).count();
        PRECEDENCE * if *chore == Chore::Adopt { rank() as u32 } else { 0 }
    }

    /// Sends logs, usage and snapshots on, until the server stops.
    pub(super) async fn tidy(self: Arc<Self>) {
        let (mut last_error, mut is_tidy) = (None, false);
        for round in 0_u64.. {
            let mut rest = TIDY;
            let mut done = self.store_logs().await.map(|search| rest = rest.max(search * REST));
            is_tidy &= round % SELDOM != 0;
            if !is_tidy {
                let tidied = self.tidy_snapshots().await;
                (is_tidy, done) = (tidied.is_ok(), done.and(tidied));
            }
            done = done.and(self.resend_parcels().await);
            // An outage is one line a minute.
            if let Err(error) = done
                && last_error.is_none_or(|it: Instant| it.elapsed() > 2 * LONGEST_WAIT)
            {
                self.complain("handover_failed", None, &error);
                last_error = Some(Instant::now());
            }
            if self.manager.stopping.run_until_cancelled(sleep(rest)).await.is_none() {
                break;
            }
        }
    }
}
