//! One secret, for one sandbox.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use bulkhead_plan::event::Reason;
use bulkhead_plan::secret::{Secret, Source};
use bulkhead_plan::sync::lock;
use rustix::time::{ClockId, DynamicClockId, clock_gettime, clock_gettime_dynamic};

use crate::source::{self, Watch};
use crate::{Error, Value, Vault, handle};

/// Values that are remembered after a rotation, so that their echoes are still recognised.
const REMEMBERED: usize = 8;
/// How long after a failure a command may run again.
const RETRY: Duration = Duration::from_secs(5);

/// The holder of a budget that other sandboxes draw on too.
pub trait Lender: Debug + Send + Sync {
    /// Whether the secret of this name may be used. With `spend`, that costs one request.
    fn admit(&self, secret: &str, spend: bool) -> Result<(), Reason>;
}

/// A secret's handle, its current value and what is left of its budget.
#[derive(Debug)]
pub struct Lease {
    secret: Secret,
    handle: String,
    /// Where its command is looked for.
    path: OsString,
    opened: Duration,
    state: Mutex<State>,
    /// Held while the command runs, so that requests which come together run it once.
    refreshing: Mutex<()>,
    lender: OnceLock<Arc<dyn Lender>>,
}

#[derive(Debug)]
struct State {
    watch: Watch,
    /// Oldest first.
    values: VecDeque<Value>,
    /// Whether the last of `values` may still be used.
    live: bool,
    rotations: u64,
    fetched: Duration,
    requests: u64,
    recent: VecDeque<Duration>,
}

impl Lease {
    /// Fetches the value, so that a missing one is known before the sandbox starts, and makes a
    /// new handle. `variable` looks up one of the caller's variables.
    pub fn open(
        secret: &Secret,
        vault: Option<&Vault>,
        variable: &dyn Fn(&str) -> Option<OsString>,
    ) -> Result<Self, Error> {
        let (value, watch) = source::open(&secret.source, vault, variable)
            .map_err(|problem| Error::Source { name: secret.name.clone(), problem })?;
        let handle = handle::make(&value, secret.prefix.as_deref())?;
        let opened = now();
        let state = Mutex::new(State {
            watch,
            values: [value].into(),
            live: true,
            rotations: 0,
            fetched: opened,
            requests: 0,
            recent: VecDeque::new(),
        });
        let path = source::search_path(&secret.source, variable);
        let (refreshing, lender) = Default::default();
        Ok(Self { secret: secret.clone(), handle, path, opened, state, refreshing, lender })
    }

    /// Makes each use count against `lender`'s budget as well as its own.
    pub fn draw_on(&self, lender: Arc<dyn Lender>) {
        self.lender.get_or_init(|| lender);
    }

    /// What the plan says about it.
    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    /// What the sandbox holds in place of the value.
    pub fn handle(&self) -> &str {
        &self.handle
    }

    /// Takes one request from the budget, and gives the value for it.
    pub fn spend(&self) -> Result<Value, Reason> {
        self.spend_at(now())
    }

    /// Whether the secret is neither revoked nor expired. It costs nothing from the budget.
    pub fn check(&self) -> Result<(), Reason> {
        self.current(&mut self.state(), now()).and_then(|_| self.borrow(false))
    }

    /// How often the value has changed.
    pub fn rotations(&self) -> u64 {
        self.state().rotations
    }

    /// The last few values, which a host may still echo.
    pub fn values(&self) -> Vec<Value> {
        self.state().values.iter().cloned().collect()
    }

    /// Whether `text` holds one of those values, and it is too long to be there by chance.
    pub fn is_in(&self, text: &str) -> bool {
        let is_in = |value: &str| value.len() >= 12 && text.contains(value);
        self.state().values.iter().any(|value| is_in(value.expose()))
    }

    /// Whether [`refresh`](Self::refresh) has work to do.
    pub fn is_stale(&self) -> bool {
        let Source::Command { refresh: Some(every), .. } = self.secret.source else { return false };
        let state = self.state();
        now() >= state.fetched + if state.live { every } else { every.min(RETRY) }
    }

    /// Runs the secret's command again if its answer is stale. This blocks. If the command fails,
    /// the secret counts as revoked until it next succeeds.
    pub fn refresh(&self) {
        let _turn = self.refreshing.lock();
        if let Source::Command { words, .. } = &self.secret.source
            && self.is_stale()
        {
            let value = source::run(words, &self.path).ok();
            let mut state = self.state();
            state.fetched = now();
            state.take(value);
        }
    }

    fn spend_at(&self, now: Duration) -> Result<Value, Reason> {
        let (budget, mut state) = (&self.secret.budget, self.state());
        let value = self.current(&mut state, now)?;
        if budget.requests.is_some_and(|most| state.requests >= most) {
            return Err(Reason::BudgetSpent);
        }
        if let Some((most, window)) = budget.rate {
            while state.recent.pop_front_if(|used| *used + window <= now).is_some() {}
            if state.recent.len() >= most as usize {
                return Err(Reason::RateLimited);
            }
        }
        self.borrow(true)?;
        state.recent.extend(budget.rate.map(|_| now));
        state.requests += 1;
        Ok(value)
    }

    fn borrow(&self, spend: bool) -> Result<(), Reason> {
        self.lender.get().map_or(Ok(()), |lender| lender.admit(&self.secret.name, spend))
    }

    fn current(&self, state: &mut State, now: Duration) -> Result<Value, Reason> {
        if self.secret.budget.expires.is_some_and(|after| now.saturating_sub(self.opened) >= after)
        {
            return Err(Reason::Expired);
        }
        let value = state.watch.look(state.values.back().filter(|_| state.live));
        state.take(value.clone());
        value.ok_or(Reason::Revoked)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    fn take(&mut self, value: Option<Value>) {
        self.live = value.is_some();
        if let Some(value) = value.filter(|value| Some(value) != self.values.back()) {
            self.values.drain(..self.values.len().saturating_sub(REMEMBERED - 1));
            self.values.push_back(value);
            self.rotations += 1;
        }
    }
}

/// The time since boot. Unlike `Instant`, it goes on while a laptop sleeps.
fn now() -> Duration {
    let time = clock_gettime_dynamic(DynamicClockId::Boottime);
    time.unwrap_or_else(|_| clock_gettime(ClockId::Monotonic)).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(secret: &Secret, vault: Option<&Vault>) -> Result<Lease, Error> {
        Lease::open(secret, vault, &|name| (name == "KEY").then(|| "exported".into()))
    }

    fn spent(lease: &Lease) -> Result<String, Reason> {
        lease.spend().map(|value| value.expose().to_owned())
    }

    #[test]
    fn the_vault_overtakes_the_variable_and_a_removal_does_not_bring_it_back() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::at(folder.path());
        let lease = open(&Secret::new("KEY"), Some(&vault)).unwrap();
        assert_eq!(spent(&lease), Ok("exported".into()));
        vault.set("KEY", &Value::new(b"stored").unwrap()).unwrap();
        assert_eq!(spent(&lease), Ok("stored".into()));
        vault.remove("KEY").unwrap();
        assert_eq!(spent(&lease), Err(Reason::Revoked));
        assert_eq!(lease.values().len(), 2);
    }

    #[test]
    fn a_budget_counts_only_what_it_lets_through() {
        let mut secret = Secret::new("KEY");
        secret.budget.requests = Some(4);
        secret.budget.rate = Some((2, Duration::from_secs(10)));
        secret.budget.expires = Some(Duration::from_secs(60));
        let lease = open(&secret, None).unwrap();
        let at = |seconds| lease.spend_at(lease.opened + Duration::from_secs(seconds)).err();
        let (rate, spent) = (Some(Reason::RateLimited), Some(Reason::BudgetSpent));
        let expected = [None, None, rate, None, rate, None, spent, Some(Reason::Expired)];
        assert_eq!([0, 5, 9, 10, 14, 15, 59, 60].map(at), expected);
    }

    #[test]
    fn a_command_is_run_again_when_stale_and_its_failure_revokes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "first\n").unwrap();
        let words = vec!["cat".into(), file.path().to_str().unwrap().into()];
        let mut secret = Secret::new("KEY");
        secret.source = Source::Command { words, refresh: Some(Duration::ZERO) };
        let lease = open(&secret, None).unwrap();
        std::fs::write(&file, "second\n").unwrap();
        assert_eq!(spent(&lease), Ok("first".into()));
        lease.refresh();
        assert_eq!(spent(&lease), Ok("second".into()));
        std::fs::write(&file, "").unwrap();
        lease.refresh();
        assert_eq!(spent(&lease), Err(Reason::Revoked));
    }

    #[test]
    fn what_a_failed_command_printed_is_neither_used_nor_quoted() {
        let mut secret = Secret::new("KEY");
        let words = ["sh", "-c", "echo made-up; exit 3"].map(String::from).into();
        secret.source = Source::Command { words, refresh: None };
        let message = open(&secret, None).unwrap_err().to_string();
        assert_eq!(message, "the secret KEY has no value: from `sh`, exit status: 3");
    }
}
