//! The right to use one sandbox.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_plan::Tool;

use bulkhead_policy::ceiling::covers;
use bulkhead_runtime::rules::{Change, Rules};
use data_encoding::HEXLOWER;
use ring::hmac;
use serde_json::json;

use super::travel::moving;
use super::{Caller, Manager, Record, Sandbox, blocking, lock, no_sandbox};
use crate::error::{Kind, Result};

/// A caller, and a sandbox that it reaches.
#[derive(Clone, Debug)]
pub struct Access {
    pub sandbox: Arc<Sandbox>,
    pub caller: Caller,
}

/// What a pass is for. A pass stands for one token in one sandbox, and dies with either. These
/// names are signed, so a new name would void the passes that clients hold.
#[derive(Clone, Copy, Debug)]
pub enum Pass {
    /// Commands, files and code.
    Inside,
    /// Only its ports.
    Ports,
    /// Its ports, and E2B's calls on contexts, for which the SDKs send no other.
    Traffic,
}

impl Deref for Access {
    type Target = Arc<Sandbox>;

    fn deref(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }
}

impl Manager {
    /// Another tenant's sandbox looks just like one that does not exist.
    pub fn access(&self, caller: &Caller, id: &str) -> Result<Access> {
        let sandbox = self.find(id).filter(|it| caller.reaches(&it.tenant));
        sandbox.map(|sandbox| Access { sandbox, caller: caller.clone() }).ok_or_else(|| {
            // It may have left since the call was routed here.
            match self.handover.get().is_some_and(|it| it.is_elsewhere(id)) {
                true => moving(),
                false => no_sandbox(),
            }
        })
    }

    /// What [`Access::pass`] gave out. This counts as one of its token's calls.
    pub fn access_by_pass(&self, purposes: &[Pass], pass: &str) -> Result<Access> {
        let signed = pass.rsplit_once('.').filter(|(text, tag)| {
            let tag = HEXLOWER.decode(tag.as_bytes()).unwrap_or_default();
            let mut signed = purposes.iter().map(|purpose| format!("{purpose:?} {text}"));
            signed.any(|it| hmac::verify(self.pass_key(), it.as_bytes(), &tag).is_ok())
        });
        let named = signed.and_then(|(text, _)| text.split_once('.'));
        let Some((id, Ok(token))) = named.map(|(id, token)| (id, token.parse())) else {
            return Kind::Unauthorized.fail("that is not an access token of this server's");
        };
        self.access(&self.admit(self.token(token)?)?, id)
    }

    fn pass_key(&self) -> &hmac::Key {
        self.fleet.as_ref().and_then(|it| it.pass_key()).unwrap_or(&self.key)
    }

    /// The pass of the token with this id.
    pub fn pass(&self, purpose: Pass, sandbox: &str, token: i64) -> String {
        let text = format!("{sandbox}.{token}");
        let tag = hmac::sign(self.pass_key(), format!("{purpose:?} {text}").as_bytes());
        format!("{text}.{}", HEXLOWER.encode(tag.as_ref()))
    }
}

impl Access {
    /// A secret that gives this access and no other. Its token is noted among the holders.
    pub fn pass(&self, purpose: Pass) -> Result<String> {
        let token = self.caller.token().id;
        if !self.read(|record| record.holders.contains(&token)) {
            self.write(|record| record.holders.insert(token))?;
        }
        Ok(self.manager.pass(purpose, self.id(), token))
    }

    /// Whether both the sandbox's access list and the token's have `tool`.
    pub fn offers(&self, tool: Tool) -> bool {
        self.plan.offers(tool) && self.caller.ceiling().offers(tool)
    }

    /// Call before any use of `tool`. One that is not granted is refused and logged.
    pub async fn permit(&self, tool: Tool) -> Result<()> {
        if !self.offers(tool) {
            let (kept, name) = (self.kept.clone(), tool.name());
            let token = &self.caller.token().name;
            let record = json!({"kind": "tool", "tool": name, "decision": {"allowed": false}, "token": token});
            self.manager.log.write("tool_refused", json!({"sandbox": self.id(), "tool": name}));
            _ = blocking(move || Ok(kept.note(record)?)).await;
            return Kind::Forbidden.fail(format!("the tool `{name}` is not granted"));
        }
        self.awake().await
    }

    /// Call before anything runs in it.
    pub(super) fn check_cpu_quota(&self) -> Result<()> {
        self.manager.check_cpu_quota(&self.caller)
    }

    /// Lets it go on. Its time starts again, with `timeout` or else its last one.
    pub async fn resume(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_cpu_quota()?;
        self.run(move |sandbox| sandbox.resume_now(timeout)).await
    }

    pub async fn rules(&self) -> Result<Rules> {
        self.run(|sandbox| Ok(sandbox.kept.change_rules(&[])?)).await
    }

    /// Changes its host rules. Only an operator can go beyond the caller's ceiling.
    pub async fn change_rules(&self, changes: Vec<Change>) -> Result<Rules> {
        let ceiling = &self.caller.ceiling().network;
        for change in changes.iter().filter(|_| !self.caller.is_operator()) {
            match change {
                Change::Allow(rule) if !covers(&ceiling.allow, rule) => {
                    return Kind::Forbidden
                        .fail(format!("the policy has no rule that covers {rule}"));
                }
                Change::RemoveDeny(rule)
                    if ceiling.deny.contains(rule) || self.read(|it| it.imposed.contains(rule)) =>
                {
                    return Kind::Forbidden
                        .fail(format!("only an operator can stop denying {rule}"));
                }
                _ => {}
            }
        }
        // The sandbox may have been made with a token that has fewer exceptions than this one.
        let widens = changes.iter().any(|change| matches!(change, Change::Allow(_)));
        let kept_out = ceiling.deny.iter().filter(|_| widens && !self.caller.is_operator());
        let kept_out: Vec<_> = kept_out.cloned().collect();
        let by_operator = self.caller.is_operator();
        self.run(move |sandbox| {
            let turn = lock(&sandbox.turn);
            // No pod may start it from a copy with the old rules.
            sandbox.reclaim(&turn)?;
            let now = sandbox.kept.change_rules(&[])?;
            let missing = kept_out.into_iter().filter(|rule| !now.deny.contains(rule));
            let changes: Vec<_> = missing.map(Change::Deny).chain(changes).collect();
            sandbox.write(|record| {
                record.travel.changes += 1;
                changes.iter().filter(|_| by_operator).for_each(|it| impose(record, it));
            })?;
            Ok(sandbox.kept.change_rules(&changes)?)
        })
        .await
    }
}

fn impose(record: &mut Record, change: &Change) {
    let (imposed, given) = (&mut record.imposed, &mut record.gifts.hosts);
    match change {
        Change::Allow(rule) if !given.contains(rule) => given.push(rule.clone()),
        Change::Deny(rule) if !imposed.contains(rule) => imposed.push(rule.clone()),
        Change::RemoveDeny(rule) => imposed.retain(|other| other != rule),
        _ => {}
    }
}
