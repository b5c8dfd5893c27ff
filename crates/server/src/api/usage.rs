//! Usage, as JSON and as CSV.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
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
}

/// What the tenant has used. An operator sees every tenant's.
#[utoipa::path(get, path = "/v1/usage", params(Asked),
    responses((status = 200, content((Rows = "application/json"), (String = "text/csv")))))]
async fn list_usage(
    State(manager): State<Shared>,
    caller: Caller,
    Query(Asked { by, sandbox, format, after }): Query<Asked>,
) -> Result<Response> {
    let page = move |after| {
        let (manager, caller, sandbox) = (manager.clone(), caller.clone(), sandbox.clone());
        async move {
            let rows =
                manager.usage(&caller, by.unwrap_or_default(), sandbox, (after, PAGE)).await?;
            Result::<_>::Ok(Rows { next: rows.get(PAGE as usize - 1).map(|it| it.number), rows })
        }
    };
    let after = after.unwrap_or(0);
    if format != Some(Format::Csv) {
        return Ok(Json(page(after).await?).into_response());
    }
    let pages = stream::try_unfold(Some(after), move |after| {
        let page = after.map(&page);
        async move {
            let Some(page) = page else { return Result::<_>::Ok(None) };
            let Rows { rows, next } = page.await?;
            Ok(Some((rows.iter().map(csv_line).collect::<String>(), next)))
        }
    });
    let body = Body::from_stream(stream::iter([Ok(TITLES.to_owned())]).chain(pages));
    Ok(([(header::CONTENT_TYPE, "text/csv")], body).into_response())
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
async fn get_usage(access: Access) -> Result<Json<Usage>> {
    let id = Some(access.id().to_owned());
    let rows = access.manager.usage(&access.caller, Grouping::Sandbox, id, (0, 1)).await?;
    Ok(Json(rows.first().map(|row| row.usage).unwrap_or_default()))
}
