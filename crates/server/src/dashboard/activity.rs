//! What the audit logs tell of present sandboxes: who started whom, and what was refused.

use std::collections::BTreeMap;
use std::iter;

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bulkhead_plan::event::Reason;
use bulkhead_plan::host::{HostPattern, HostRule};
use bulkhead_plan::report::Denied;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::digest::{Digest, Digests, Survey};
use crate::api::Routes;
use crate::error::{Error, Result};
use crate::fleet::{Row, Spread, Unanswered};
use crate::http::{Json, Query, Shared};
use crate::manager::{Caller, Filter, blocking};

/// Of denials, and of sub-agents, in one answer.
const MAX_ITEMS: usize = 1000;

pub fn routes() -> Routes {
    let routes = Routes::new().routes(routes!(list_agents)).routes(routes!(list_denials));
    routes.layer(Extension(Digests::default()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Scope {
    /// Only this sandbox.
    sandbox: Option<String>,
}

/// Looks at each sandbox that is asked about, newest first, with the sub-agents beneath it. The
/// answer has what `look` finds under `field`.
async fn survey<T: Serialize>(
    (manager, caller, digests, spread): (Shared, Caller, Digests, Spread),
    (scope, field): (Scope, &str),
    look: impl Fn(&mut Survey, Family) -> Vec<T> + Send + 'static,
) -> Result<Response> {
    let sandboxes = match &scope.sandbox {
        Some(id) => vec![manager.access(&caller, id)?.sandbox],
        None => manager.list(&caller, &Filter::default(), usize::MAX).0,
    };
    let own = blocking(move || {
        let survey = digests.survey(&manager.home.audit());
        let mut survey = survey.map_err(|cause| Error::of_host("list the audit logs", cause))?;
        let mut room = MAX_ITEMS;
        let found = sandboxes.iter().flat_map(|it| {
            let agents = children(&mut survey, it.id(), &mut room);
            let found = look(&mut survey, Family { sandbox: it.id().into(), agents });
            found.into_iter().map(|shown| Row::of(it, &shown))
        });
        found.take(MAX_ITEMS).collect()
    });
    let show = |mut rows: Vec<Row>, _| {
        rows.sort_by_key(|it| -it.number);
        let shown: Vec<_> = rows.into_iter().take(MAX_ITEMS).map(|it| it.shown).collect();
        Json(BTreeMap::from([(field, shown)]))
    };
    Ok(match scope.sandbox {
        Some(_) => show(own.await?, Unanswered::default()).into_response(),
        None => spread.answer(own.await?, show).await,
    })
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only has a schema")]
struct Families {
    sandboxes: Vec<Family>,
}

#[derive(Serialize, ToSchema)]
struct Family {
    sandbox: String,
    agents: Vec<Agent>,
}

/// A sandbox that another has asked for: a sub-agent, or one for its code.
#[derive(Serialize, ToSchema)]
struct Agent {
    name: String,
    running: bool,
    argv: Vec<String>,
    tier: Option<String>,
    memory_bytes: Option<u64>,
    /// Its status, once it has ended.
    code: Option<u64>,
    reason: Option<String>,
    cpu_ms: Option<u64>,
    #[schema(no_recursion)]
    agents: Vec<Agent>,
}

fn children(survey: &mut Survey, parent: &str, room: &mut usize) -> Vec<Agent> {
    let (names, logs) = survey.look(parent, |it| (it.children.clone(), it.logs.clone()));
    let text = |value: &Value| value.as_str().map(String::from);
    let mut agents = Vec::new();
    for name in names {
        let running = survey.is_running(&name);
        // A log that merely has this name may be the operator's, or another tenant's.
        let is_own =
            |it: &Digest| text(&it.plan["parent"]["log"]).is_some_and(|id| logs.contains_key(&id));
        let describe = |it: &Digest| Agent {
            name: name.clone(),
            running,
            argv: it.argv.clone(),
            tier: text(&it.plan["tier"]),
            memory_bytes: it.plan["limits"]["memory_bytes"].as_u64(),
            code: it.end["exit"]["code"].as_u64(),
            reason: text(&it.end["exit"]["reason"]),
            cpu_ms: it.end["usage"]["cpu_ms"].as_u64(),
            agents: Vec::new(),
        };
        if *room > 0
            && let Some(agent) = survey.look(&name, |it| is_own(it).then(|| describe(it)))
        {
            *room -= 1;
            agents.push(Agent { agents: children(survey, &name, room), ..agent });
        }
    }
    agents
}

/// The sandboxes that have started sub-agents, with the last 100 children of each parent.
#[utoipa::path(get, path = "/v1/agents", params(Scope), responses((status = 200, body = Families)))]
async fn list_agents(
    State(manager): State<Shared>,
    caller: Caller,
    Extension(digests): Extension<Digests>,
    spread: Spread,
    Query(scope): Query<Scope>,
) -> Result<Response> {
    let look = |_: &mut Survey, it: Family| if it.agents.is_empty() { vec![] } else { vec![it] };
    survey((manager, caller, digests, spread), (scope, "sandboxes"), look).await
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only has a schema")]
struct Denials {
    denials: Vec<Denial>,
}

#[derive(Serialize, ToSchema)]
struct Denial {
    sandbox: String,
    /// The sub-agent that was refused, if it was not the sandbox itself.
    agent: Option<String>,
    /// A host, perhaps with a port, or `tool` and a name.
    target: String,
    reason: String,
    count: u64,
    /// The rule that would allow it, if one can be added to the running sandbox.
    rule: Option<String>,
    /// Whether that rule has been added since.
    allowed: bool,
}

/// The sandbox chose the target, so nothing wider than one name is ever offered.
fn rule_for(denied: &Denied) -> Option<String> {
    let rule = denied.target.parse::<HostRule>().ok()?;
    let is_unlisted = denied.reason == Reason::NotAllowed.to_string();
    (is_unlisted && matches!(rule.pattern, HostPattern::Name(_))).then(|| rule.to_string())
}

fn denials_of(digest: &Digest, sandbox: &str, agent: Option<&str>) -> Vec<Denial> {
    let tools = digest.tools.iter().map(|(tool, (count, why))| {
        let why = if why.is_empty() { "not granted" } else { why };
        let mut denied = Denied::new(format!("tool {tool}"), why.into(), None);
        denied.count = *count;
        denied
    });
    let describe = |denied: Denied| {
        let rule = rule_for(&denied).filter(|_| agent.is_none());
        Denial {
            sandbox: sandbox.into(),
            agent: agent.map(String::from),
            allowed: rule.as_ref().is_some_and(|rule| digest.allowed.contains(rule)),
            rule,
            target: denied.target,
            reason: denied.reason,
            count: denied.count,
        }
    };
    digest.denials.summary().into_iter().chain(tools).map(describe).collect()
}

fn names(agents: &[Agent]) -> Vec<&str> {
    agents.iter().flat_map(|it| iter::once(&*it.name).chain(names(&it.agents))).collect()
}

/// What sandboxes and their sub-agents were refused, with each different refusal once.
#[utoipa::path(get, path = "/v1/denials", params(Scope), responses((status = 200, body = Denials)))]
async fn list_denials(
    State(manager): State<Shared>,
    caller: Caller,
    Extension(digests): Extension<Digests>,
    spread: Spread,
    Query(scope): Query<Scope>,
) -> Result<Response> {
    let look = |survey: &mut Survey, Family { sandbox, agents }| {
        let all = iter::once(None).chain(names(&agents).into_iter().map(Some));
        let of = |agent: Option<&str>| {
            survey.look(agent.unwrap_or(&sandbox), |it| denials_of(it, &sandbox, agent))
        };
        all.flat_map(of).collect::<Vec<_>>()
    };
    survey((manager, caller, digests, spread), (scope, "denials"), look).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_unlisted_name_is_offered() {
        let rule = |target: &str, reason: Reason| {
            rule_for(&Denied::new(target.into(), reason.to_string(), None))
        };
        assert_eq!(rule("a.test:8080", Reason::NotAllowed).unwrap(), "a.test:8080");
        assert_eq!(rule("a.test", Reason::DenyRule), None);
        for target in ["*.test", "@pypi", "192.0.2.1:80", "192.0.2.0/24", "further names"] {
            assert_eq!(rule(target, Reason::NotAllowed), None, "{target}");
        }
    }
}
