//! What a sandbox takes along to another pod, and how it leaves and arrives.
//!
//! One rule keeps it from running in two places: while it is `offered`, it is paused, and it does
//! nothing until [`Sandbox::reclaim`] has won its claim.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use bulkhead_plan::host::HostRule;
use bulkhead_plan::login::Login;
use bulkhead_plan::secret::Secret;
use bulkhead_plan::{Plan, Tool};
use bulkhead_policy::ceiling::{self, Wish};
use bulkhead_runtime::kept::Kept;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ledger::Line;
use super::usage::Reading;
use super::{Manager, Record, Sandbox, lock, no_sandbox};
use crate::db::now_ms;
use crate::error::{Error, Kind, Result, quoted};

/// How a sandbox stands to its claim and to its copy in the bucket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Travel {
    /// What the claim says while this copy of the sandbox is the true one.
    pub grip: Option<String>,
    /// Whether the claim may let another pod take it.
    pub offered: bool,
    /// Counts what makes the stored copy old.
    pub changes: u64,
    /// That count when it was last stored.
    pub stored_at: Option<u64>,
    /// The generation that has its present files.
    pub files: Option<u64>,
    /// Whether it was paused only to be moved.
    pub goes_on: bool,
    /// How often it has been adopted.
    pub moves: u32,
}

impl Travel {
    pub fn is_stored(&self) -> bool {
        self.offered && self.stored_at == Some(self.changes)
    }

    pub(super) fn files_change(&mut self) {
        (self.changes, self.files) = (self.changes + 1, None);
    }
}

/// What a sandbox was given that is not the policy's, and so must be told to another pod.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gifts {
    /// Whether its secrets, or its logins, are its token's own.
    pub secrets: bool,
    pub logins: bool,
    /// What an operator has allowed.
    pub hosts: Vec<HostRule>,
}

/// A stored sandbox, but for its files. It names secrets, and has none of their values.
#[derive(Debug, Serialize, Deserialize)]
pub struct Passport {
    pub tenant: String,
    number: i64,
    pub record: Record,
    /// The id of its image.
    image: Option<String>,
    wish: Wish,
    host_ports: Vec<u16>,
    tools: BTreeSet<Tool>,
    secrets: Option<Vec<Secret>>,
    logins: Option<Vec<Login>>,
    usage: Option<Line>,
}

impl Passport {
    fn new(sandbox: &Sandbox, plan: Plan) -> Result<Self> {
        let (mut record, mut wish) = (sandbox.read(Record::clone), Wish::default());
        (record.contexts).iter_mut().for_each(|it| it.busy = false);
        let Plan { limits, network, .. } = plan;
        (wish.tier, wish.screen, wish.gpu) = (Some(plan.tier), plan.screen, Some(plan.gpu));
        (wish.memory, wish.millicpus, wish.pids) = (limits.memory, limits.millicpus, limits.pids);
        (wish.disk, wish.timeout, wish.tools) = (limits.disk, limits.timeout, plan.offered);
        (wish.allow, wish.deny) = (Some(network.allow), network.deny);
        wish.secrets = Some(network.secrets.iter().map(|it| it.name.clone()).collect());
        wish.logins = Some(network.logins.iter().map(|it| it.name.clone()).collect());
        let common = &sandbox.manager.settings.policy.env;
        let own = plan.env.into_iter().filter(|(name, value)| common.get(name) != Some(value));
        wish.env =
            own.filter_map(|(name, value)| Some((name, value.into_string().ok()?))).collect();
        Ok(Self {
            tenant: sandbox.tenant.clone(),
            number: sandbox.number,
            image: plan.image,
            wish,
            host_ports: network.host_ports,
            tools: plan.tools,
            secrets: record.gifts.secrets.then_some(network.secrets),
            logins: record.gifts.logins.then_some(network.logins),
            usage: sandbox.manager.line_of(sandbox)?,
            record,
        })
    }

    /// What it had, as far as `policy` grants that.
    fn beneath(&self, policy: &Plan) -> Plan {
        let mut wish = self.wish.clone();
        wish.deny.retain(|it| !policy.network.deny.contains(it));
        let mut plan = ceiling::meet(policy, &wish);
        plan.tools.retain(|it| self.tools.contains(it));
        let network = &mut plan.network;
        let is_given =
            |it: &HostRule| self.record.gifts.hosts.contains(it) && !network.allow.contains(it);
        let given: Vec<_> = wish.allow.into_iter().flatten().filter(is_given).collect();
        network.allow.extend(given);
        let ports = policy.network.host_ports.iter().filter(|it| self.host_ports.contains(it));
        network.host_ports = ports.copied().collect();
        self.secrets.iter().for_each(|own| network.secrets.clone_from(own));
        self.logins.iter().for_each(|own| network.logins.clone_from(own));
        plan
    }
}

impl Manager {
    /// Its plan on this pod.
    pub fn plan_for(&self, id: &str, passport: &Passport) -> Result<Plan> {
        let mut plan = passport.beneath(&self.settings.policy);
        // Without a name, it has whatever the policy has.
        if let Some(name) = &passport.record.image {
            let same = passport.image.as_ref().and_then(|it| self.stored_image(it).ok());
            plan.image = Some(same.or_else(|| self.stored_image(name).ok()).ok_or_else(|| {
                let advice = "its operator gives every pod that image with --template";
                Kind::Refused.because(format!("this pod has no image {}; {advice}", quoted(name)))
            })?);
        }
        plan.name = Some(id.into());
        self.furnish(&mut plan).map(|()| plan)
    }

    /// Makes a paused sandbox with the files of the snapshot `from`. The caller has its claim.
    pub fn arrive(
        self: &Arc<Self>,
        passport: Passport,
        plan: Plan,
        from: &str,
    ) -> Result<Arc<Sandbox>> {
        let Passport { tenant, number, mut record, usage, .. } = passport;
        let (id, options) = (plan.name.clone().unwrap_or_default(), &self.settings.options);
        // A server that was killed may have left half of it.
        _ = Kept::at(&id, options)?.remove(true);
        self.db.lock().execute("DELETE FROM sandboxes WHERE id = ?1", [&id])?;
        self.drop_line(&tenant, &id)?;
        record.reading = Reading::at(now_ms());
        // It keeps its place in lists, unless another pod has given out the same number.
        let taken = self
            .db
            .lock()
            .prepare("SELECT 1 FROM sandboxes WHERE number = ?1")?
            .exists([number])?;
        let number = if taken { self.next_number() } else { Some(number) };
        self.table().count_in(&tenant, plan.limits.memory.unwrap_or(u64::MAX));
        let arrived = self.enter(&tenant, number, plan, record, |plan| {
            let kept = Kept::create(plan, Some(from), options)?.0;
            let settle = || {
                kept.note(json!({"kind": "lifecycle", "change": "adopt"}))?;
                kept.pause()?;
                self.add_lines(None, usage.as_slice())
            };
            settle().inspect_err(|_| _ = kept.remove(true)).map(|()| kept)
        });
        arrived.inspect(|sandbox| sandbox.announce("adopted"))
    }
}

pub(super) fn moving() -> Error {
    Kind::Unavailable.because("the sandbox is moving to another pod; try again")
}

impl Sandbox {
    /// Whether a drain is handing it over.
    pub fn is_leaving(&self) -> bool {
        self.leaving.try_read().is_err()
    }

    /// Why a call to one that is `gone` or leaving has failed.
    pub fn why_gone(&self) -> Error {
        if self.has_left.load(Relaxed) {
            let text = "the sandbox has left this pod, and its processes have ended; try again";
            return Kind::Unavailable.because(text);
        }
        if self.gone.is_cancelled() { no_sandbox() } else { moving() }
    }

    /// Whether a client waits for something in it.
    pub fn is_in_use(&self) -> bool {
        self.processes.are_heard() || self.contexts.have_cells() || self.tools.are_called()
    }

    /// Makes sure that no other pod has it, or can take it. Call before it runs or changes.
    pub(super) fn reclaim(&self, turn: &MutexGuard<'_, ()>) -> Result<()> {
        if self.has_left.load(Relaxed) || self.is_leaving() {
            return Err(self.why_gone());
        }
        let travel = self.read(|it| it.travel.clone());
        let Some(grip) = travel.grip.filter(|_| travel.offered) else { return Ok(()) };
        let Some(handover) = self.manager.handover.get() else {
            let why = "another pod may have this sandbox; only a server with its --fleet can tell";
            return Kind::Unavailable.fail(why);
        };
        match handover.take_back(self.id(), &grip)? {
            true => self.write(|it| {
                (it.travel.offered, it.travel.changes) = (false, it.travel.changes + 1)
            }),
            false => self.discard(turn).and_then(|()| Err(self.why_gone())),
        }
    }

    /// Call after a write to its files that a pause may have overtaken.
    pub(super) fn wrote(&self) -> Result<()> {
        if self.manager.handover.get().is_some() && self.read(|it| it.paused) {
            self.write(|it| it.travel.files_change())?;
            if self.has_left.load(Relaxed) || self.is_leaving() {
                return Err(self.why_gone());
            }
        }
        Ok(())
    }

    /// Its passport, if it is paused. Files that are not stored yet become the snapshot `spare`.
    pub fn pack(&self, spare: &str) -> Result<Option<Passport>> {
        let _turn = lock(&self.turn);
        if self.gone.is_cancelled() || !self.read(|it| it.paused) {
            return Ok(None);
        }
        self.measure();
        let passport = Passport::new(self, self.kept.info()?.plan)?;
        if passport.record.travel.files.is_none() {
            self.manager.delete_snapshot(spare).and_then(|()| self.capture(spare))?;
        }
        Ok(Some(passport))
    }

    /// Has `publish` write its claim, if it is still as it was when it was `packed`. Says whether
    /// that was done.
    pub fn offer(&self, packed: &Travel, publish: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let _turn = lock(&self.turn);
        let begin = |Record { travel, .. }: &mut Record| {
            travel.offered |= travel.changes == packed.changes;
            travel.changes == packed.changes
        };
        if self.gone.is_cancelled() || !self.write(begin)? || !publish()? {
            return Ok(false);
        }
        self.write(|Record { travel, .. }| {
            if travel.changes == packed.changes {
                (travel.stored_at, travel.files) = (Some(packed.changes), packed.files);
            }
            travel.is_stored()
        })
    }

    /// For one that another pod has taken.
    pub fn depart(&self) -> Result<()> {
        self.discard(&lock(&self.turn))
    }

    /// Its usage has gone with it, and must not count here too.
    fn discard(&self, _turn: &MutexGuard<'_, ()>) -> Result<()> {
        if !self.is_listed() {
            return Ok(());
        }
        self.has_left.store(true, Relaxed);
        self.gone.cancel();
        self.manager.drop_line(&self.tenant, self.id())?;
        self.erase()
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::Profile;

    use super::*;

    fn rules(text: &str) -> Vec<HostRule> {
        text.split_whitespace().map(|it| it.parse().unwrap()).collect()
    }

    #[test]
    fn it_gets_no_more_than_it_had_or_than_the_policy_grants() {
        let passport = json!({
            "tenant": "t", "number": 1, "host_ports": [], "tools": [],
            "record": {"gifts": {"hosts": rules("given.test withdrawn.test")}},
            "wish": {
                "memory": 1 << 30, "pids": 16, "secrets": ["KEPT", "ENDED"], "env": {"A": "b"},
                "allow": rules("kept.test ended.test given.test"), "deny": rules("own.test both.test"),
            },
        });
        let passport: Passport = serde_json::from_value(passport).unwrap();
        let mut policy = Plan::new(Profile::Agent);
        policy.limits.memory = Some(1 << 29);
        (policy.network.allow, policy.network.deny) =
            (rules("kept.test new.test"), rules("both.test"));
        (policy.network.secrets, policy.network.host_ports) =
            (["KEPT", "NEW"].map(Secret::new).into(), vec![80]);

        let Plan { limits, network, env, .. } = passport.beneath(&policy);
        assert_eq!((limits.memory, limits.pids), (Some(1 << 29), Some(16)));
        assert_eq!(network.allow, rules("kept.test given.test"));
        assert_eq!(network.deny, rules("both.test own.test"));
        assert_eq!((network.secrets, network.host_ports), (vec![Secret::new("KEPT")], vec![]));
        assert_eq!(env["A"], "b");
    }
}
