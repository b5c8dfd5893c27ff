//! The API's calls about sandboxes that exist.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::describe::{Asked, described, metric, opened};
use super::input::Domain;
use super::network::Network;
use super::{Page, api_status, check_alive, lifetime, problem};
use crate::db::after;
use crate::error::{Kind, Result, quoted};
use crate::fleet::{Row, Spread, page_of};
use crate::http::{Json, Query, Shared};
use crate::manager::{Access, Caller, Filter};

const MAX_FORKS: u32 = 20;

/// The body of any call.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Call {
    timeout: Option<u32>,
    memory: Option<bool>,
    count: Option<u32>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    paused_retention_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Search {
    metadata: String,
    state: String,
    order: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
}

#[derive(Deserialize)]
pub struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

impl Search {
    fn filter(&self) -> Result<Filter> {
        let states: Vec<_> = self.state.split(',').filter(|it| !it.is_empty()).collect();
        if let Some(other) = states.iter().find(|it| !["running", "paused"].contains(it)) {
            return Kind::BadRequest
                .fail(format!("{} is not `running` or `paused`", quoted(other)));
        }
        let (running, paused) = (states.contains(&"running"), states.contains(&"paused"));
        // The SDKs encode each name and value once more.
        let decode = |it: &str| percent_encoding::percent_decode_str(it).decode_utf8_lossy().into();
        let pairs = url::form_urlencoded::parse(self.metadata.as_bytes());
        let metadata = pairs.map(|(key, value)| (decode(&key), decode(&value))).collect();
        Ok(Filter { paused: (running != paused).then_some(paused), metadata, before: None })
    }

    fn earliest_ms(&self) -> Result<i64> {
        let Some(text) = &self.started_after else { return Ok(0) };
        match OffsetDateTime::parse(text, &Rfc3339) {
            Ok(time) => Ok((time.unix_timestamp_nanos() / 1_000_000) as i64),
            Err(_) => Kind::BadRequest.fail(format!("{} is not an RFC 3339 time", quoted(text))),
        }
    }
}

pub async fn list(
    State(manager): State<Shared>,
    caller: Caller,
    domain: Domain,
    spread: Spread,
    Query(search): Query<Search>,
    Query(page): Query<Page>,
) -> Result<Response> {
    let (mut filter, earliest) = (search.filter()?, search.earliest_ms()?);
    let rising = search.order.as_deref() == Some("asc");
    filter.before = page.next_token.filter(|_| !rising);
    let is_plain = !rising && earliest == 0 && search.template.is_none();
    let limit = if is_plain { page.limit() + 1 } else { usize::MAX };
    let (mut found, _) = manager.list(&caller, &filter, limit);
    found.retain(|sandbox| {
        sandbox.read(|record| {
            record.created_ms >= earliest
                && search.template.as_ref().is_none_or(|it| *it == Asked::of(record).template)
        })
    });
    if rising {
        found.retain(|it| page.next_token.is_none_or(|last| it.number > last));
        found.reverse();
    }
    let own = found.iter().take(page.limit() + 1).map(|it| Row::of(it, &described(it, &domain)));
    let show = |mut rows: Vec<Row>, _| {
        rows.sort_by_key(|it| if rising { it.number } else { -it.number });
        let next = page_of(&mut rows, page.limit(), |it| it.number);
        Page::answer(next, rows.into_iter().map(|it| it.shown).collect())
    };
    Ok(spread.answer(own.collect::<Result<_>>()?, show).await)
}

pub async fn info(access: Access, domain: Domain) -> Result<Json<Value>> {
    check_alive(&access).map(|()| Json(described(&access, &domain)))
}

pub async fn kill(access: Access) -> Result<StatusCode> {
    access.remove().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_timeout(access: Access, Json(call): Json<Call>) -> Result<StatusCode> {
    access.set_timeout(lifetime(call.timeout))?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_retention(access: Access, Json(call): Json<Call>) -> Result<StatusCode> {
    let seconds = call.paused_retention_seconds;
    access.write(|it| it.rest.retention = seconds.map(|it| Duration::from_secs(it.into())))?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(access: Access, Json(call): Json<Call>) -> Result<StatusCode> {
    if access.read(|record| record.paused) {
        return Kind::Paused.fail("the sandbox is paused already");
    }
    access.pause(call.memory == Some(false)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes one that is paused. A running one's timeout is only ever made longer.
pub async fn connect(
    access: Access,
    domain: Domain,
    Json(call): Json<Call>,
) -> Result<impl IntoResponse> {
    check_alive(&access)?;
    let now = described(&access, &domain);
    for (name, asked) in [("cpuCount", call.cpu_count), ("memoryMB", call.memory_mb)] {
        if asked.is_some_and(|it| now[name] != it) {
            let advice = "make a new one from a snapshot";
            Kind::BadRequest.fail(format!("a sandbox's {name} cannot change; {advice}"))?;
        }
    }
    let timeout = lifetime(call.timeout);
    let (paused, end) = access.read(|record| (record.paused, record.expires_ms));
    if paused {
        if call.memory == Some(false) {
            access.run(|sandbox| sandbox.rest(true)).await?;
        }
        access.resume(Some(timeout)).await?;
    } else if end.is_some_and(|end| end < after(timeout)) {
        access.set_timeout(timeout)?;
    }
    Ok((if paused { StatusCode::CREATED } else { StatusCode::OK }, Json(opened(&access, &domain)?)))
}

pub async fn fork(
    access: Access,
    domain: Domain,
    Json(call): Json<Call>,
) -> Result<impl IntoResponse> {
    let count @ 1..=MAX_FORKS = call.count.unwrap_or(1) else {
        return Kind::BadRequest.fail(format!("count must be 1 to {MAX_FORKS}"));
    };
    let mut results = Vec::new();
    for _ in 0..count {
        let fork = access.fork().await;
        let fork =
            fork.and_then(|it| it.set_timeout(lifetime(call.timeout)).and(opened(&it, &domain)));
        results.push(match fork {
            Ok(sandbox) => json!({"sandbox": sandbox}),
            Err(error) => json!({"error": problem(api_status(&error), &error.message)}),
        });
    }
    Ok((StatusCode::CREATED, Json(results)))
}

pub async fn set_network(access: Access, Json(network): Json<Network>) -> Result<StatusCode> {
    network.check()?;
    access.awake().await?;
    let mut asked = access.read(Asked::of);
    network.egress.replace(&asked.egress, &access).await?;
    asked.egress = network.egress;
    access.write(|record| asked.store(&mut record.extra))?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn metrics(
    access: Access,
    Query(Span { start, end }): Query<Span>,
) -> Result<Json<Vec<Value>>> {
    let span = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    let samples = access.samples().await?;
    let within = samples.iter().filter(|it| span.contains(&(it.time_ms / 1000)));
    Ok(Json(within.map(|it| metric(&access, it)).collect()))
}
