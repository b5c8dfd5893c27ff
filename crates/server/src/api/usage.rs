//! Usage, as JSON and as CSV.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{Kind, Result};
use crate::fleet::{Spread, Unanswered, page_of};
use crate::http::{Json, Query, Shared};
use crate::manager::{Access, Caller, Grouping, Usage, UsageRow};

const PAGE: u32 = 1000;
const TITLES: &str = "tenant,sandbox,call,started_ms,wall_seconds,cpu_seconds,gb_seconds,\
                      gpu_seconds,sent_bytes,received_bytes,cost\r\n";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_usage)).routes(routes!(get_usage))
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Json,
    Csv,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// A row for each tenant, which is the default, for each sandbox or for each call.
    by: Option<Grouping>,
    /// Only this sandbox, which may have been removed.
    sandbox: Option<String>,
    /// JSON comes in pages of 1,000 rows, and CSV whole.
    format: Option<Format>,
    /// The `next` of the page before.
    after: Option<i64>,
}

#[derive(Serialize, ToSchema)]
struct Rows {
    rows: Vec<UsageRow>,
    next: Option<i64>,
    #[serde(skip_serializing_if = "Unanswered::is_empty")]
    unanswered: Unanswered,
}

/// One question about usage, to be answered a page at a time.
#[derive(Clone)]
struct Pages {
    manager: Shared,
    caller: Caller,
    spread: Spread,
    by: Grouping,
    sandbox: Option<String>,
}

impl Pages {
    /// A tenant's row is a sum over pods, so each pod gives all of those.
    async fn own(&self, after: i64) -> Result<Vec<UsageRow>> {
        let whole = self.by == Grouping::Tenant && self.manager.fleet.is_some();
        let span = if whole { (0, u32::MAX) } else { (after, PAGE + 1) };
        self.manager.usage(&self.caller, self.by, self.sandbox.clone(), span).await
    }

    async fn page(&self, after: i64) -> Result<Rows> {
        let encoded = self.sandbox.as_ref().map(|id| utf8_percent_encode(id, NON_ALPHANUMERIC));
        let sandbox = encoded.map(|id| format!("&sandbox={id}")).unwrap_or_default();
        let by = format!("{:?}", self.by).to_lowercase();
        let url = format!("/v1/usage?by={by}&after={after}{sandbox}");
        let url = url.parse().or_else(|_| Kind::BadRequest.fail("the sandbox's id is too long"))?;
        let mut rows = self.own(after).await?;
        let unanswered = self.spread.at(url).extend(&mut rows).await;
        if self.by != Grouping::Call {
            add_up(&mut rows);
        }
        rows.retain(|it| it.number > after);
        rows.sort_by_key(|it| it.number);
        Ok(Rows { next: page_of(&mut rows, PAGE as usize, |it| it.number), rows, unanswered })
    }
}

/// Makes one row of those that several pods have for the same tenant or sandbox.
fn add_up(rows: &mut Vec<UsageRow>) {
    rows.sort_by(|a, b| (&a.tenant, &a.sandbox, a.number).cmp(&(&b.tenant, &b.sandbox, b.number)));
    rows.dedup_by(|later, first| {
        let same = (&later.tenant, &later.sandbox) == (&first.tenant, &first.sandbox);
        if same {
            first.usage += later.usage;
        }
        same
    });
}

/// What the tenant has used. An operator sees every tenant's.
#[utoipa::path(get, path = "/v1/usage", params(Asked),
    responses((status = 200, content((Rows = "application/json"), (String = "text/csv")))))]
async fn list_usage(
    State(manager): State<Shared>,
    caller: Caller,
    spread: Spread,
    Query(Asked { by, sandbox, format, after }): Query<Asked>,
) -> Result<Response> {
    let pages = Pages { manager, caller, spread, by: by.unwrap_or_default(), sandbox };
    if pages.spread.is_part {
        return Ok(Json(pages.own(after.unwrap_or(0)).await?).into_response());
    }
    let first = pages.page(after.unwrap_or(0)).await?;
    let unanswered = first.unanswered.clone();
    if format != Some(Format::Csv) {
        return Ok((unanswered, Json(first)).into_response());
    }
    let lines = |page: &Rows| page.rows.iter().map(csv_line).collect::<String>();
    let start = stream::iter([Ok(TITLES.to_owned() + &lines(&first))]);
    let rest = stream::try_unfold((pages, first), move |(pages, last)| async move {
        let Some(after) = last.next else { return Ok(None) };
        let page = pages.page(after).await?;
        // The header has gone out, so only breaking off can say that rows are missing.
        if page.unanswered.0.iter().any(|pod| !last.unanswered.0.contains(pod)) {
            return Kind::PodUnavailable.fail("a pod has stopped answering");
        }
        Ok(Some((lines(&page), (pages, page))))
    });
    let body = Body::from_stream(start.chain(rest));
    Ok((unanswered, [(header::CONTENT_TYPE, "text/csv")], body).into_response())
}

/// Every text here is a checked name or our own word, so none needs quotes or starts a formula.
fn csv_line(row: &UsageRow) -> String {
    let UsageRow { tenant, sandbox, call, started_ms, usage, .. } = row;
    let [sandbox, call] = [sandbox, call].map(|it| it.as_deref().unwrap_or_default());
    let seconds = [usage.wall_seconds, usage.cpu_seconds, usage.gb_seconds, usage.gpu_seconds];
    let seconds = seconds.map(|it| format!("{it:.3}")).join(",");
    let (sent, received) = (usage.sent_bytes, usage.received_bytes);
    let cost = usage.cost.map(|it| format!("{it:.9}")).unwrap_or_default();
    format!("{tenant},{sandbox},{call},{started_ms},{seconds},{sent},{received},{cost}\r\n")
}

/// What one sandbox has used.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/usage", responses((status = 200, body = Usage)))]
async fn get_usage(access: Access, spread: Spread) -> Result<(Unanswered, Json<Usage>)> {
    let (manager, sandbox) = (access.manager.clone(), Some(access.id().to_owned()));
    let pages = Pages { manager, caller: access.caller, spread, by: Grouping::Sandbox, sandbox };
    let Rows { rows, unanswered, .. } = pages.page(0).await?;
    Ok((unanswered, Json(rows.first().map(|row| row.usage).unwrap_or_default())))
}
