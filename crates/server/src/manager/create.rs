//! Makes sandboxes, within their callers' ceilings and quotas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_plan::Plan;
use bulkhead_policy::ceiling::{self, Wish};
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::own;
use rusqlite::params;
use serde_json::Value;

use super::sandbox::Rest;
use super::state::MAX_WAITING;
use super::travel::Gifts;
use super::usage::Reading;
use super::{Access, Caller, Manager, OnTimeout, Record, Sandbox, Table, blocking};
use crate::db::{self, after, now_ms};
use crate::error::{Kind, Result, quoted};

/// Every sandbox's home, in any image.
pub const HOME: &str = "/home/user";
/// Where agent frameworks put their files.
const WORKSPACE: &str = "/workspace";
/// For a sandbox's metadata, and for its variables.
const MAX_TEXT_BYTES: usize = 128 << 10;
/// For its allow rules, and for its deny rules.
const MAX_RULES: usize = 1024;

/// What a client asks for.
#[derive(Clone, Debug, Default)]
pub struct NewSandbox {
    pub wish: Wish,
    /// A template, or the name or id of a stored image. Nothing is pulled.
    pub image: Option<String>,
    /// One of the tenant's snapshots.
    pub snapshot: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub timeout: Option<Duration>,
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
    pub public: bool,
    pub rest: Rest,
    pub extra: BTreeMap<String, Value>,
}

impl NewSandbox {
    fn check(&self) -> Result<()> {
        for (what, pairs) in [("metadata", &self.metadata), ("variables", &self.wish.env)] {
            let bytes: usize = pairs.iter().map(|(key, it)| key.len() + it.len() + 16).sum();
            if bytes > MAX_TEXT_BYTES {
                let most = MAX_TEXT_BYTES >> 10;
                return Kind::TooLarge.fail(format!("a sandbox may have {most} KiB of {what}"));
            }
        }
        match self.wish.deny.len().max(self.wish.allow.as_ref().map_or(0, Vec::len)) {
            ..=MAX_RULES => Ok(()),
            _ => Kind::TooLarge.fail(format!("a sandbox may have {MAX_RULES} rules of each kind")),
        }
    }
}

impl Manager {
    pub async fn create(self: &Arc<Self>, caller: &Caller, new: NewSandbox) -> Result<Access> {
        new.check()?;
        let mut plan = ceiling::grant(caller.ceiling(), &new.wish)
            .map_err(|excess| Kind::Forbidden.because(excess))?;
        let snapshot = match &new.snapshot {
            Some(name) => Some(self.fetch_snapshot(caller, name).await?),
            None => None,
        };
        let image = new.image.or_else(|| snapshot.as_ref()?.image.clone());
        if let Some(name) = &image {
            plan.image = Some(self.stored_image(name)?);
        }
        self.furnish(&mut plan)?;
        let terms = &caller.token().terms;
        let (secrets, logins) = (terms.secrets.is_some(), terms.logins.is_some());
        let record = Record {
            timeout: new.timeout.or(self.settings.timeout),
            on_timeout: new.on_timeout,
            auto_resume: new.auto_resume,
            public: new.public,
            rest: new.rest,
            image,
            metadata: new.metadata,
            extra: new.extra,
            imposed: caller.ceiling().network.deny.clone(),
            gifts: Gifts { secrets, logins, hosts: Vec::new() },
            ..Record::default()
        };
        let options = self.settings.options.clone();
        let start = move |plan: &Plan| {
            Ok(Kept::create(plan, snapshot.as_ref().map(|it| &*it.stored), &options)?.0)
        };
        self.add(caller, plan, record, start).await
    }

    /// Adds what each sandbox of a server's has.
    pub fn furnish(&self, plan: &mut Plan) -> Result<()> {
        plan.stored = vec![HOME.into(), WORKSPACE.into()];
        plan.workdir.get_or_insert_with(|| HOME.into());
        let launcher = &self.settings.options.launcher;
        bulkhead_tools::toolbox::prepare(plan, launcher)?;
        // A connection to a port is made by this program, inside.
        Ok(own::show_binary(plan, launcher)?)
    }

    /// The id of the image that a client means by `name`.
    pub fn stored_image(&self, name: &str) -> Result<String> {
        let named = self.settings.templates.get(name).map_or(name, String::as_str);
        let image = self.home.images().find(named).ok().flatten();
        image.map(|it| it.id().to_string()).ok_or_else(|| {
            Kind::NotFound.because(format!(
                "this server has no image {}; its operator adds one with `bulkhead image pull`",
                quoted(name)
            ))
        })
    }

    async fn add(
        self: &Arc<Self>,
        caller: &Caller,
        mut plan: Plan,
        mut record: Record,
        start: impl FnOnce(&Plan) -> Result<Kept> + Send + 'static,
    ) -> Result<Access> {
        let crowded = format!("{MAX_WAITING} sandboxes wait for their start; try again shortly");
        let _place = self.starts.1.try_acquire().or_else(|_| Kind::Unavailable.fail(crowded))?;
        let turn = self.starts.0.acquire().await.or_else(|_| Kind::Internal.fail("no turn"))?;
        // The work gives the turn back, since it goes on if the client leaves.
        turn.forget();
        let (this, caller) = (self.clone(), caller.clone());
        blocking(move || {
            let made = db::new_id().and_then(|id| {
                let id = this.fleet.as_ref().map(|it| it.tagged(&id)).unwrap_or(id);
                (plan.name, record.created_ms) = (Some(id), now_ms());
                record.expires_ms = record.timeout.map(after);
                record.reading = Reading::at(record.created_ms);
                this.start(&caller, plan, record, start)
            });
            this.starts.0.add_permits(1);
            made.map(|sandbox| Access { sandbox, caller })
        })
        .await
    }

    fn start(
        self: &Arc<Self>,
        caller: &Caller,
        plan: Plan,
        record: Record,
        start: impl FnOnce(&Plan) -> Result<Kept>,
    ) -> Result<Arc<Sandbox>> {
        self.check_cpu_quota(caller)?;
        self.reserve(caller, plan.limits.memory.unwrap_or(u64::MAX))?;
        let made = self.enter(caller.tenant(), self.next_number(), plan, record, start);
        made.inspect(|sandbox| sandbox.announce("created"))
    }

    /// Starts one that has been counted in. The row comes first: a row without a sandbox is dropped
    /// by the next server, but a sandbox without a row would stay for ever.
    pub(super) fn enter(
        self: &Arc<Self>,
        tenant: &str,
        number: Option<i64>,
        plan: Plan,
        record: Record,
        start: impl FnOnce(&Plan) -> Result<Kept>,
    ) -> Result<Arc<Sandbox>> {
        let memory = plan.limits.memory.unwrap_or(u64::MAX);
        let insert = || -> Result<i64> {
            let db = self.db.lock();
            let mut insert = db.prepare_cached(
                "INSERT INTO sandboxes (number, id, tenant, record) VALUES (?, ?, ?, ?)",
            )?;
            Ok(insert.insert(params![
                number,
                plan.name,
                tenant,
                serde_json::to_string(&record)?
            ])?)
        };
        let (number, kept) =
            insert().and_then(|number| Ok((number, start(&plan)?))).inspect_err(|_| {
                self.table().count_out(tenant, memory);
                _ = self.db.lock().execute("DELETE FROM sandboxes WHERE id = ?1", [&plan.name]);
            })?;
        let sandbox = Sandbox::new(self, number, tenant.into(), kept, plan, record);
        sandbox.processes.know_all();
        self.table().insert(sandbox.clone());

        Ok(sandbox)
    }
}

impl Access {
    /// A new sandbox of the caller's, with this one's grants and files.
    pub async fn fork(&self) -> Result<Access> {
        let plan = self.run(|source| Ok(source.kept.info()?.plan)).await?;
        if !self.caller.is_operator() && !ceiling::is_within(&plan, self.caller.ceiling()) {
            return Kind::Forbidden.fail(
                "the sandbox has more than this token may grant; make a new one from a snapshot",
            );
        }
        let record = self.read(|it| Record {
            paused: false,
            rest: Rest { since_ms: None, ..it.rest },
            holders: Default::default(),
            contexts: Vec::new(),
            travel: Default::default(),
            ..it.clone()
        });
        let source = self.sandbox.clone();
        let start = move |plan: &Plan| {
            let fork = source.kept.fork(plan.name.as_deref().unwrap_or(""), &[]);
            source.renew_watches();
            Ok(fork?.0)
        };
        self.manager.add(&self.caller, plan, record, start).await
    }
}

impl Table {
    pub(super) fn count_in(&mut self, tenant: &str, memory: u64) {
        let tenant = self.tenants.entry(tenant.into()).or_default();
        (self.count, tenant.count) = (self.count + 1, tenant.count + 1);
        tenant.memory += u128::from(memory);
    }

    pub(super) fn count_out(&mut self, tenant: &str, memory: u64) {
        let tenant = self.tenants.entry(tenant.into()).or_default();
        (self.count, tenant.count) = (self.count - 1, tenant.count - 1);
        tenant.memory -= u128::from(memory);
    }

    pub(super) fn insert(&mut self, sandbox: Arc<Sandbox>) {
        let tenant = self.tenants.entry(sandbox.tenant.clone()).or_default();
        tenant.sandboxes.insert(sandbox.number, sandbox.clone());
        self.by_id.insert(sandbox.id().into(), sandbox);
    }

    /// Says whether it was there.
    pub(super) fn remove(&mut self, sandbox: &Sandbox) -> bool {
        let known = self.by_id.remove(sandbox.id()).is_some();
        if known {
            self.tenants.get_mut(&sandbox.tenant).map(|it| it.sandboxes.remove(&sandbox.number));
            self.count_out(&sandbox.tenant, sandbox.memory());
        }
        known
    }
}
