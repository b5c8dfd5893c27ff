//! E2B's network settings as host rules. "The internet" is the caller's ceiling.

use std::collections::BTreeMap;

use bulkhead_plan::Plan;
use bulkhead_plan::host::HostRule;
use bulkhead_policy::ceiling::covers;
use bulkhead_runtime::rules::Change;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Kind, Result, quoted};
use crate::manager::Access;

const EVERYTHING: [&str; 2] = ["0.0.0.0/0", "::/0"];

/// What a client has asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Egress {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    pub internet: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    #[serde(flatten)]
    pub egress: Egress,
    pub allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Network {
    pub fn check(&self) -> Result<()> {
        if self.expose_localhost_ports == Some(false) {
            return Kind::BadRequest.fail(
                "exposeLocalhostPorts cannot be off, since a Bulkhead sandbox has only a loopback",
            );
        }
        super::refuse_others(&self.others)
    }
}

fn rules(texts: &[String]) -> Result<Vec<HostRule>> {
    let texts = texts.iter().filter(|text| !EVERYTHING.contains(&text.as_str()));
    let wrong =
        |text| Kind::BadRequest.because(format!("{} is not a host or a range", quoted(text)));
    texts.map(|text| text.parse().map_err(|_| wrong(text))).collect()
}

impl Egress {
    /// The only hosts to allow, if not the ceiling's, and those to deny. In E2B an allowed host
    /// wins over a denied one, and here it is the reverse.
    pub fn rules(&self, ceiling: &Plan) -> Result<(Option<Vec<HostRule>>, Vec<HostRule>)> {
        let has_all = |texts: &[String]| texts.iter().any(|it| EVERYTHING.contains(&it.as_str()));
        let (allow, mut deny) = (rules(&self.allow_out)?, rules(&self.deny_out)?);
        if let Some(rule) = allow.iter().find(|rule| !covers(&ceiling.network.allow, rule)) {
            return Kind::Forbidden.fail(format!(
                "this key's policy has no rule that covers {rule}; the operator adds one with --allow"
            ));
        }
        if has_all(&self.allow_out) {
            return Ok((None, Vec::new()));
        }
        if self.internet == Some(false) || has_all(&self.deny_out) {
            return Ok((Some(allow), Vec::new()));
        }
        deny.retain(|rule| !covers(&allow, rule));
        match allow.iter().find(|rule| covers(&deny, rule)) {
            Some(rule) => Kind::BadRequest.fail(format!(
                "{rule} is within a denied range; deny 0.0.0.0/0, and list all that is allowed"
            )),
            None => Ok((None, deny)),
        }
    }

    /// Puts these in place of `before`. Nothing is open in between that both keep closed.
    pub async fn replace(&self, before: &Self, access: &Access) -> Result<()> {
        let ceiling = access.caller.ceiling();
        let (allow, deny) = self.rules(ceiling)?;
        if allow.is_some() && !access.plan.network.host_ports.is_empty() {
            return Kind::BadRequest
                .fail("a --host-port can be closed only when a sandbox is made");
        }
        let (allow, now) = (allow.unwrap_or(ceiling.network.allow.clone()), access.rules().await?);
        let beyond = |all: &[HostRule], known: &[HostRule]| {
            Vec::from_iter(all.iter().filter(|it| !known.contains(it)).cloned()).into_iter()
        };
        let was_asked = rules(&before.deny_out)?;
        let is_ours = |it: &HostRule| was_asked.contains(it) && !ceiling.network.deny.contains(it);
        let changes = (beyond(&deny, &now.deny).map(Change::Deny))
            .chain(beyond(&now.allow, &allow).map(Change::RemoveAllow))
            .chain(beyond(&allow, &now.allow).map(Change::Allow))
            .chain(beyond(&now.deny, &deny).filter(is_ours).map(Change::RemoveDeny));
        access.change_rules(changes.collect()).await.map(drop)
    }
}
