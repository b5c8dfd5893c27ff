//! Making, listing, pausing and removing sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{self, RawQuery};
use axum::http::StatusCode;
use axum::response::Response;
use bulkhead_plan::{Plan, Screen, Tier, Tool};
use bulkhead_policy::ceiling::Wish;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::network::host_rules;
use crate::error::{Kind, Result};
use crate::fleet::{Row, Spread, Unanswered, page_of};
use crate::http::{Json, Query, Shared};
use crate::manager::{self, Access, Caller, Filter, OnTimeout, Sample};
use crate::tokens::Quotas;

const LEAST_MEMORY: u64 = 16 << 20;
const LEAST_PIDS: u32 = 8;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_me))
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, remove_sandbox))
        .routes(routes!(set_timeout))
        .routes(routes!(pause_sandbox))
        .routes(routes!(resume_sandbox))
        .routes(routes!(fork_sandbox))
        .routes(routes!(get_stats))
        .routes(routes!(get_audit))
}

/// What is left out is as in the token's ceiling. More than that is refused.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct NewSandbox {
    /// `native`, `gvisor` or `microvm`: the policy's tier, or a stronger one.
    #[schema(value_type = Option<String>, example = "native")]
    tier: Option<Tier>,
    /// A template, or an image that the server has stored.
    image: Option<String>,
    /// Start with the files of this snapshot.
    snapshot: Option<String>,
    #[schema(minimum = 16777216)]
    memory_bytes: Option<u64>,
    #[schema(minimum = 0.01, maximum = 4096)]
    cpus: Option<f64>,
    #[schema(minimum = 8)]
    pids: Option<u32>,
    disk_bytes: Option<u64>,
    gpu: Option<Vec<String>>,
    /// The only hosts that it may dial, as `--allow` takes them.
    allow: Option<Vec<String>>,
    deny: Vec<String>,
    /// The only secrets that it gets handles for.
    secrets: Option<Vec<String>>,
    /// The only logins whose cookies its requests get.
    logins: Option<Vec<String>>,
    /// The size of its desktop.
    #[schema(value_type = Option<String>, example = "1280x800")]
    screen: Option<Screen>,
    /// Its access list.
    #[schema(value_type = Option<Vec<String>>)]
    tools: Option<Vec<Tool>>,
    env: BTreeMap<String, String>,
    metadata: BTreeMap<String, String>,
    /// How long it runs. The default is an hour.
    timeout_ms: Option<u64>,
    on_timeout: OnTimeout,
    /// Whether a call to it resumes it, when it is paused.
    auto_resume: bool,
}

impl NewSandbox {
    fn read(self) -> Result<manager::NewSandbox> {
        if self.memory_bytes.is_some_and(|it| it < LEAST_MEMORY)
            || self.pids.is_some_and(|it| it < LEAST_PIDS)
            || self.cpus.is_some_and(|it| !(0.01..=4096.0).contains(&it))
        {
            return Kind::BadRequest.fail("a sandbox needs 16 MiB, 8 pids and 0.01 to 4096 cpus");
        }
        let mut wish = Wish::default();
        (wish.tier, wish.memory, wish.pids) = (self.tier, self.memory_bytes, self.pids);
        wish.millicpus = self.cpus.map(|cpus| (cpus * 1000.0).round() as u32);
        (wish.disk, wish.gpu, wish.secrets, wish.env) =
            (self.disk_bytes, self.gpu, self.secrets, self.env);
        (wish.logins, wish.screen) = (self.logins, self.screen);
        wish.allow = self.allow.as_deref().map(host_rules).transpose()?;
        (wish.deny, wish.tools) =
            (host_rules(&self.deny)?, self.tools.map(FromIterator::from_iter));
        Ok(manager::NewSandbox {
            wish,
            image: self.image,
            snapshot: self.snapshot,
            metadata: self.metadata,
            timeout: self.timeout_ms.map(Duration::from_millis),
            on_timeout: self.on_timeout,
            auto_resume: self.auto_resume,
            ..Default::default()
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Running,
    Paused,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Sandbox {
    id: String,
    tenant: String,
    /// In a fleet, the pod that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
    state: State,
    tier: &'static str,
    image: Option<String>,
    created_ms: i64,
    /// A paused sandbox does not expire.
    expires_ms: Option<i64>,
    on_timeout: OnTimeout,
    metadata: BTreeMap<String, String>,
    /// Whether it is paused and in the fleet's store, so that it outlives its pod.
    stored: bool,
    /// How often it has gone to another pod, each time with its files and without its processes.
    moves: u32,
    /// What it was made with. Its rules may have changed since.
    grants: Grants,
}

/// A missing limit is no limit.
#[derive(Serialize, ToSchema)]
struct Grants {
    tier: &'static str,
    memory_bytes: Option<u64>,
    cpus: Option<f64>,
    pids: Option<u32>,
    disk_bytes: Option<u64>,
    gpu: Vec<String>,
    allow: Vec<String>,
    deny: Vec<String>,
    secrets: Vec<String>,
    logins: Vec<String>,
    tools: Vec<&'static str>,
}

impl Grants {
    fn of(plan: &Plan) -> Self {
        let (limits, network) = (&plan.limits, &plan.network);
        Self {
            tier: plan.tier.name(),
            memory_bytes: limits.memory,
            cpus: limits.millicpus.map(|it| f64::from(it) / 1000.0),
            pids: limits.pids,
            disk_bytes: limits.disk,
            gpu: plan.gpu.clone(),
            allow: network.allow.iter().map(ToString::to_string).collect(),
            deny: network.deny.iter().map(ToString::to_string).collect(),
            secrets: network.secrets.iter().map(|it| it.name.clone()).collect(),
            logins: network.logins.iter().map(|it| it.name.clone()).collect(),
            tools: Tool::ALL.into_iter().filter(|it| plan.offers(*it)).map(Tool::name).collect(),
        }
    }
}

impl Sandbox {
    pub fn of(sandbox: &manager::Sandbox) -> Self {
        sandbox.read(|record| Self {
            id: sandbox.id().into(),
            tenant: sandbox.tenant.clone(),
            pod: sandbox.manager.fleet.as_ref().map(|it| it.pod.clone()),
            state: if record.paused { State::Paused } else { State::Running },
            tier: sandbox.plan.tier.name(),
            image: record.image.clone(),
            created_ms: record.created_ms,
            expires_ms: record.expires_ms,
            on_timeout: record.on_timeout,
            metadata: record.metadata.clone(),
            stored: record.travel.is_stored(),
            moves: record.travel.moves,
            grants: Grants::of(&sandbox.plan),
        })
    }
}

#[derive(Serialize, ToSchema)]
struct Me {
    token: String,
    tenant: String,
    operator: bool,
    expires_ms: Option<i64>,
    ceiling: Grants,
    quotas: Quotas,
}

/// The caller's token, and what it allows.
#[utoipa::path(get, path = "/v1/me", responses((status = 200, body = Me)))]
async fn get_me(caller: Caller) -> Json<Me> {
    let (token, terms) = (caller.token().name.clone(), caller.token().terms.clone());
    let (tenant, operator, expires_ms) = (terms.tenant, terms.operator, terms.expires_ms);
    Json(Me {
        token,
        tenant,
        operator,
        expires_ms,
        ceiling: Grants::of(caller.ceiling()),
        quotas: terms.quotas,
    })
}

/// Makes and starts a sandbox.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = NewSandbox,
    responses((status = 201, body = Sandbox)))]
async fn create_sandbox(
    extract::State(manager): extract::State<Shared>,
    caller: Caller,
    Json(new): Json<NewSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    let access = manager.create(&caller, new.read()?).await?;
    Ok((StatusCode::CREATED, Json(Sandbox::of(&access))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// The default is 100, and the most is 1,000.
    limit: Option<u32>,
    /// The `next` of the page before.
    after: Option<i64>,
    state: Option<State>,
}

#[derive(Serialize, ToSchema)]
struct Page {
    #[schema(value_type = Vec<Sandbox>)]
    sandboxes: Vec<Box<RawValue>>,
    next: Option<i64>,
    #[serde(skip_serializing_if = "Unanswered::is_empty")]
    unanswered: Unanswered,
}

/// Lists the tenant's sandboxes, newest first. An operator sees every tenant's.
#[utoipa::path(get, path = "/v1/sandboxes", responses((status = 200, body = Page)), params(Listing,
    ("metadata" = Option<Vec<String>>, Query, description = "`KEY=VALUE`. All must match.")))]
async fn list_sandboxes(
    extract::State(manager): extract::State<Shared>,
    caller: Caller,
    Query(listing): Query<Listing>,
    RawQuery(query): RawQuery,
    spread: Spread,
) -> Result<Response> {
    let query = query.unwrap_or_default();
    let pairs =
        url::form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "metadata");
    let pairs = pairs.map(|(_, it)| it.split_once('=').map(|(key, it)| (key.into(), it.into())));
    let malformed = || Kind::BadRequest.because("write each `metadata` as KEY=VALUE");
    let metadata = pairs.collect::<Option<_>>().ok_or_else(malformed)?;
    let paused = listing.state.map(|it| it == State::Paused);
    let filter = Filter { paused, metadata, before: listing.after };
    let limit = page_size(listing.limit);
    let (own, _) = manager.list(&caller, &filter, limit + 1);
    let own = own.iter().map(|it| Row::of(it, &Sandbox::of(it))).collect::<Result<_>>()?;
    let show = |mut rows: Vec<Row>, unanswered| {
        rows.sort_by_key(|it| -it.number);
        let next = page_of(&mut rows, limit, |it| it.number);
        Json(Page { sandboxes: rows.into_iter().map(|it| it.shown).collect(), next, unanswered })
    };
    Ok(spread.answer(own, show).await)
}

fn page_size(asked: Option<u32>) -> usize {
    asked.unwrap_or(100).clamp(1, 1000) as usize
}

/// One sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", responses((status = 200, body = Sandbox)))]
async fn get_sandbox(access: Access) -> Json<Sandbox> {
    Json(Sandbox::of(&access))
}

/// Kills its processes, and removes its files.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", responses((status = 204)))]
async fn remove_sandbox(access: Access) -> Result<StatusCode> {
    access.remove().await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout_ms: u64,
}

/// Sets how long it runs from now.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/timeout", request_body = Timeout,
    responses((status = 200, body = Sandbox)))]
async fn set_timeout(access: Access, Json(new): Json<Timeout>) -> Result<Json<Sandbox>> {
    access.set_timeout(Duration::from_millis(new.timeout_ms)).map(|()| Json(Sandbox::of(&access)))
}

/// Freezes its processes. They keep their memory.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", responses((status = 200, body = Sandbox)))]
async fn pause_sandbox(access: Access) -> Result<Json<Sandbox>> {
    access.pause(false).await.map(|()| Json(Sandbox::of(&access)))
}

/// Lets it go on. Its timeout starts again.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", responses((status = 200, body = Sandbox)))]
async fn resume_sandbox(access: Access) -> Result<Json<Sandbox>> {
    access.resume(None).await.map(|()| Json(Sandbox::of(&access)))
}

/// Makes a sandbox with the same grants, files and metadata.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", responses((status = 201, body = Sandbox)))]
async fn fork_sandbox(access: Access) -> Result<(StatusCode, Json<Sandbox>)> {
    access.fork().await.map(|fork| (StatusCode::CREATED, Json(Sandbox::of(&fork))))
}

#[derive(Serialize, ToSchema)]
struct Stats {
    #[serde(flatten)]
    now: Sample,
    /// Up to 360 samples since the server's start, oldest first.
    history: Vec<Sample>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    /// Leaves the samples up to this time out of the history.
    after_ms: Option<i64>,
}

/// What it uses now. This does not wake it.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/stats", params(Since),
    responses((status = 200, body = Stats)))]
async fn get_stats(access: Access, Query(since): Query<Since>) -> Result<Json<Stats>> {
    let mut history = access.samples().await?;
    let now = history.last().copied().unwrap_or_default();
    history.retain(|it| Some(it.time_ms) > since.after_ms);
    Ok(Json(Stats { now, history }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Span {
    /// How many records to skip: the `next` of the page before.
    after: Option<u32>,
    /// The default is 100, and the most is 1,000.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct Records {
    #[schema(value_type = Vec<Object>)]
    records: Vec<Value>,
    next: usize,
}

/// Its audit log, oldest first.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/audit", params(Span),
    responses((status = 200, body = Records)))]
async fn get_audit(access: Access, Query(span): Query<Span>) -> Result<Json<Records>> {
    let after = span.after.unwrap_or(0) as usize;
    let records = access.audit(after, page_size(span.limit)).await?;
    Ok(Json(Records { next: after + records.len(), records }))
}
