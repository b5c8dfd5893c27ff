//! Who calls, and how often.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use bulkhead_plan::Plan;
use tokio_util::sync::CancellationToken;

use super::{Manager, lock};
use crate::error::{Kind, Result};
use crate::tokens::{self, Token};

/// Calls of one token that have not begun their answer.
const MAX_CALLS: usize = 512;

/// The holder of a token that works.
#[derive(Clone, Debug)]
pub struct Caller(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    token: Token,
    ceiling: Plan,
    revoked: CancellationToken,
    /// The calls that it could make at once, as of when.
    allowance: Mutex<(f64, Instant)>,
    /// Each call holds a copy.
    calls: Arc<()>,
}

impl Caller {
    pub fn token(&self) -> &Token {
        &self.0.token
    }

    pub fn tenant(&self) -> &str {
        &self.0.token.terms.tenant
    }

    pub fn is_operator(&self) -> bool {
        self.0.token.terms.operator
    }

    /// The most that it can give a sandbox.
    pub fn ceiling(&self) -> &Plan {
        &self.0.ceiling
    }

    /// Cancelled within a second of the token's revocation or expiry.
    pub fn revoked(&self) -> &CancellationToken {
        &self.0.revoked
    }

    pub fn reaches(&self, tenant: &str) -> bool {
        self.is_operator() || self.tenant() == tenant
    }

    pub fn require_operator(&self) -> Result<()> {
        match self.is_operator() {
            true => Ok(()),
            false => Kind::Forbidden.fail("this needs a token that was made with --operator"),
        }
    }

    /// Counts against its calls at once, until it is dropped.
    pub fn place(&self) -> Arc<()> {
        self.0.calls.clone()
    }

    fn spend(&self) -> Result<()> {
        if Arc::strong_count(&self.0.calls) > MAX_CALLS {
            return Kind::RateLimited.fail(format!("a token may have {MAX_CALLS} calls at once"));
        }
        let rate = f64::from(self.0.token.terms.quotas.rate);
        let (left, since) = &mut *lock(&self.0.allowance);
        let waited = std::mem::replace(since, Instant::now()).elapsed();
        *left = (*left + waited.as_secs_f64() * rate).min(2.0 * rate);
        if *left < 1.0 {
            return Kind::RateLimited.fail(format!("this token may make {rate} calls a second"));
        }
        *left -= 1.0;
        Ok(())
    }
}

impl Manager {
    /// The holder of `key`. This counts as one of its calls.
    pub fn authenticate(&self, key: &str) -> Result<Caller> {
        self.admit(match &self.fleet {
            Some(fleet) => fleet.tokens().by_key(key),
            None => tokens::by_key(&self.db, key)?,
        })
    }

    pub fn token(&self, id: i64) -> Result<Option<Token>> {
        match &self.fleet {
            Some(fleet) => Ok(fleet.tokens().by_id(id)),
            None => tokens::by_id(&self.db, id),
        }
    }

    pub(super) fn admit(&self, token: Option<Token>) -> Result<Caller> {
        let token = match token {
            Some(token) if token.state() == "active" => token,
            Some(token) => {
                return Kind::Unauthorized.fail(format!("the token is {}", token.state()));
            }
            None => {
                let advice =
                    "the token is not one of this server's; `bulkhead token create` makes one";
                return Kind::Unauthorized.fail(advice);
            }
        };
        let mut callers = lock(&self.callers);
        let caller = callers.entry(token.id).or_insert_with(|| {
            let ceiling = token.terms.beneath(&self.settings.policy);
            let allowance = Mutex::new((f64::MAX, Instant::now()));
            let (revoked, calls) = Default::default();
            Caller(Arc::new(Inner { token, ceiling, revoked, allowance, calls }))
        });
        caller.spend().map(|()| caller.clone())
    }

    /// Ends the streams of tokens that have stopped working.
    pub(super) fn drop_dead_callers(&self) {
        let in_use = |caller: &&Caller| Arc::strong_count(&caller.0) > 1;
        let callers: Vec<_> = lock(&self.callers).values().filter(in_use).cloned().collect();
        for caller in callers {
            let now = self.token(caller.token().id);
            if now.is_ok_and(|token| token.is_none_or(|it| it.state() != "active")) {
                caller.revoked().cancel();
                // A fleet's token works again if its Secret is lost and then restored.
                lock(&self.callers).remove(&caller.token().id);
            }
        }
    }
}
