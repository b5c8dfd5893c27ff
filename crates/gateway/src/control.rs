//! Changes the rules of a gateway that is already running.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use bulkhead_plan::Network;
use bulkhead_plan::endpoint::{host_listeners, steers};
use bulkhead_plan::event::{Event, Kind};
use bulkhead_plan::host::HostRule;
use tokio::sync::Notify;

use crate::decide::Rules;
use crate::{Error, Sink, limits};

/// One change to a running sandbox's host rules.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Change {
    /// Adds an allow rule.
    Allow(HostRule),
    /// Adds a deny rule.
    Deny(HostRule),
    /// Removes an allow rule that is written just so.
    RemoveAllow(HostRule),
    /// Removes a deny rule that is written just so.
    RemoveDeny(HostRule),
}

/// A handle on a running gateway's rules, for any thread.
#[derive(Clone)]
pub struct Control(Arc<State>);

struct State {
    /// What the sandbox's kernel was set up for.
    planned: Network,
    rules: RwLock<Rules>,
    changed: Notify,
    sink: Arc<dyn Sink>,
}

impl Control {
    pub(crate) fn new(network: Network, sink: Arc<dyn Sink>) -> Self {
        let rules = RwLock::new(Rules::new(network.clone()));
        Self(Arc::new(State { planned: network, rules, changed: Notify::new(), sink }))
    }

    /// Records a change and makes it. Connections that it leaves without a grant are reset.
    pub fn apply(&self, change: &Change) -> Result<(), Error> {
        let (verb, rule) = match change {
            Change::Allow(rule) => ("allow", rule),
            Change::Deny(rule) => ("deny", rule),
            Change::RemoveAllow(rule) => ("remove allow", rule),
            Change::RemoveDeny(rule) => ("remove deny", rule),
        };
        let refuse = |problem| Error::Change { change: format!("{verb} {rule}"), problem };
        self.update(|rules| {
            let list = match change {
                Change::Allow(_) | Change::RemoveAllow(_) => &mut rules.network.allow,
                Change::Deny(_) | Change::RemoveDeny(_) => &mut rules.network.deny,
            };
            let adds = matches!(change, Change::Allow(_) | Change::Deny(_));
            if !adds && !list.contains(rule) {
                return Err(refuse("there is no such rule"));
            }
            if adds && list.len() >= limits::RULES {
                return Err(refuse("the sandbox has too many rules"));
            }
            if matches!(change, Change::Allow(_)) && !self.can_carry(rule) {
                return Err(refuse("only names can be added; give addresses at the start"));
            }
            let mut event = Event::new(Kind::Change);
            event.change = Some(format!("{verb} {rule}"));
            // A full disk must not keep anyone from taking a grant away.
            let widens = matches!(change, Change::Allow(_) | Change::RemoveDeny(_));
            if let Some(error) = self.0.sink.record(event).err().filter(|_| widens) {
                return Err(Error::Record(error));
            }
            list.retain(|other| other != rule);
            list.extend(adds.then(|| rule.clone()));
            Ok(())
        })
    }

    /// The grants as they are now.
    pub fn network(&self) -> Network {
        self.rules().network.clone()
    }

    /// Whether the sandbox's kernel would hand us the connections that `rule` allows.
    fn can_carry(&self, rule: &HostRule) -> bool {
        let mut alone = Network::default();
        alone.allow.push(rule.clone());
        match host_listeners(&alone) {
            listeners if listeners.is_empty() => steers(&self.0.planned, rule),
            listeners => listeners.is_subset(&host_listeners(&self.0.planned)),
        }
    }

    pub(crate) fn rules(&self) -> RwLockReadGuard<'_, Rules> {
        self.0.rules.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Edits the rules, and has each open connection judged again.
    pub(crate) fn update<T>(&self, edit: impl FnOnce(&mut Rules) -> T) -> T {
        let outcome = edit(&mut self.0.rules.write().unwrap_or_else(PoisonError::into_inner));
        self.0.changed.notify_waiters();
        outcome
    }

    /// Waits for the first change after this call.
    pub(crate) fn changed(&self) -> impl Future<Output = ()> {
        self.0.changed.notified()
    }

    pub(crate) fn planned(&self) -> &Network {
        &self.0.planned
    }

    pub(crate) fn sink(&self) -> &dyn Sink {
        &*self.0.sink
    }
}

impl std::fmt::Debug for Control {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Control").finish_non_exhaustive()
    }
}
