//! E2B's protocols, so that its SDKs work unmodified.
//!
//! E2B has an API that takes a key, and two servers in each sandbox that take its access token:
//! one for commands and files, and one for code. Here all three are routes of the one port.

mod code;
mod commands;
mod connect;
mod create;
mod describe;
mod entries;
mod filesystem;
mod frames;
mod input;
mod network;
mod sandboxes;
mod signature;
mod templates;
mod transfer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::{Next, map_request, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use axum::{Extension, Router};
use bulkhead_plan::Tool;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use self::filesystem::Watchers;
pub use self::input::sandbox_of;
pub use self::signature::is_signed_here;
use crate::error::{Error, Kind, Result, quoted};
use crate::http::{Json, Path, Shared, linger, ports};
use crate::manager::Access;

const USER: &str = "user";
/// The ports of E2B's two servers in a sandbox.
const PORTS: [u16; 2] = [49983, 49999];
/// How the routes of those servers start.
const INSIDE: [&str; 6] =
    ["/health", "/files", "/process.", "/filesystem.", "/execute", "/contexts"];
const MAX_PAGE: usize = 100;

pub fn routes() -> Router<Shared> {
    let mut api = Router::new()
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/resume", post(sandboxes::connect))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/metrics", get(sandboxes::metrics))
        .route("/sandboxes/{id}/snapshots", post(templates::take))
        .route("/snapshots", get(templates::list))
        .route("/templates/{name}", delete(templates::remove).fallback(templates::lacking))
        .route("/templates/aliases/{name}", get(templates::exists));
    for version in ["", "/v2"] {
        let all = get(sandboxes::list).post(create::create);
        api = api
            .route(&format!("{version}/sandboxes"), all)
            .route(&format!("{version}/sandboxes/{{id}}/connect"), post(sandboxes::connect));
    }
    for path in ["/templates", "/v2/templates", "/v3/templates", "/volumes", "/secrets"] {
        api = api.route(path, any(templates::lacking));
    }
    let inside = Router::new()
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/{method}", post(process_call))
        .route("/filesystem.Filesystem/{method}", post(filesystem_call))
        .route("/execute", post(code::execute))
        .route("/contexts", get(code::contexts).post(code::new_context))
        .route("/contexts/{id}", delete(code::remove))
        .route("/contexts/{id}/restart", post(code::restart));

    let api = api.route_layer(map_response(async |it| restate(it, from_api)));
    let inside = inside.route_layer(map_response(async |it| restate(it, from_inside)));
    (api.layer(Extension(Arc::<create::Recent>::default())))
        .merge(inside.layer(Extension(Arc::<Watchers>::default())))
        .route_layer(map_request(linger))
}

/// The sandbox whose host name a request has.
#[derive(Clone)]
struct Named(String);

/// Whether `route` is one of E2B's two servers in a sandbox.
pub fn is_inside(route: &str) -> bool {
    INSIDE.iter().any(|start| route.starts_with(start))
}

/// What puts an error into the form that a request's sender expects, if that is E2B's.
pub fn form_of(request: &Request) -> Option<fn(&Error) -> Response> {
    let route = request.extensions().get::<MatchedPath>()?.as_str();
    match ports::target(request) {
        Some((_, port)) if !PORTS.contains(&port) || !is_inside(route) => None,
        None if route == "/health" => sandbox_of(request.headers()).and(Some(from_inside)),
        _ if route.ends_with("/{method}") => Some(connect::form(request.headers())),
        _ if is_inside(route) => Some(from_inside),
        _ if route.starts_with("/v1/") || route.starts_with("/dashboard/") => None,
        _ if matches!(route, "/" | "/mcp" | "/metrics" | "/ready") => None,
        _ => Some(from_api),
    }
}

/// Whether a request to a port of the sandbox `id` is one for our routes.
pub fn takes(request: &mut Request, id: &str, port: u16) -> bool {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let takes = PORTS.contains(&port) && is_inside(route);
    if takes {
        request.extensions_mut().insert(Named(id.into()));
    }
    takes
}

/// A health check that names a sandbox asks whether that runs.
pub async fn health(State(manager): State<Shared>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    if input::named(&parts).is_none() {
        return next.run(Request::from_parts(parts, body)).await;
    }
    let paused = |access: Access| access.read(|record| record.paused);
    match input::inside(&manager, &parts).map(paused) {
        Ok(false) => StatusCode::NO_CONTENT.into_response(),
        Ok(true) => from_inside(&Kind::Paused.because("")),
        Err(error) => from_inside(&error),
    }
}

async fn process_call(
    State(manager): State<Shared>,
    Path(method): Path<String>,
    parts: Parts,
    body: Body,
) -> Response {
    let call = async {
        let access = input::inside(&manager, &parts)?;
        access.permit(Tool::Bash).await?;
        let timeout = connect::deadline(&parts.headers)?;
        match &*method {
            "Start" => commands::start(access, timeout, body).await,
            "Connect" => commands::reconnect(access, timeout, body).await,
            "StreamInput" => Ok(connect::once(commands::stream_input(access, body).await)),
            _ => Ok(Json(commands::unary(access, &method, body).await?).into_response()),
        }
    };
    call.await.unwrap_or_else(|error| connect::form(&parts.headers)(&error))
}

async fn filesystem_call(
    State(manager): State<Shared>,
    Extension(watchers): Extension<Arc<Watchers>>,
    Path(method): Path<String>,
    parts: Parts,
    body: Body,
) -> Response {
    let call = async {
        let access = input::inside(&manager, &parts)?;
        match &*method {
            "WatchDir" => filesystem::watch(access, connect::deadline(&parts.headers)?, body).await,
            _ => {
                Ok(Json(filesystem::unary(access, &watchers, &method, body).await?).into_response())
            }
        }
    };
    call.await.unwrap_or_else(|error| connect::form(&parts.headers)(&error))
}

fn no_call(method: &str) -> Error {
    Kind::BadRequest.because(format!("this server has no call {}", quoted(method)))
}

/// Puts an error of ours into E2B's `form`.
fn restate(response: Response, form: fn(&Error) -> Response) -> Response {
    response.extensions().get().map(form).unwrap_or(response)
}

fn problem(status: StatusCode, message: &str) -> Value {
    json!({"code": status.as_u16(), "message": message})
}

fn api_status(error: &Error) -> StatusCode {
    match error.kind {
        // The SDKs take a conflict to mean "paused already".
        Kind::Refused | Kind::Exists | Kind::NoSpace => StatusCode::BAD_REQUEST,
        kind => kind.status_and_code().0,
    }
}

fn from_api(error: &Error) -> Response {
    let status = api_status(error);
    error.respond((status, Json(problem(status, &error.message))))
}

fn from_inside(error: &Error) -> Response {
    let status = match error.kind {
        Kind::NoSandbox | Kind::Paused => StatusCode::BAD_GATEWAY,
        Kind::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        _ => api_status(error),
    };
    error.respond((status, Json(problem(status, reworded(error)))))
}

/// The SDKs know a sandbox that does not run by the words "was not found".
fn reworded(error: &Error) -> &str {
    match error.kind {
        Kind::NoSandbox => "the sandbox was not found",
        Kind::Paused => "the sandbox was not found running, but paused; connect to resume it",
        _ => &error.message,
    }
}

/// A removal takes a moment, and the SDKs ask as soon as a stream has broken off.
fn check_alive(access: &Access) -> Result<()> {
    match access.gone.is_cancelled() {
        true => Err(access.why_gone()),
        false => Ok(()),
    }
}

/// Waits until a call that streams must end.
async fn cut_off(access: &Access) -> Error {
    tokio::select! {
        () = access.gone.cancelled() => access.why_gone(),
        () = access.caller.revoked().cancelled() => {
            Kind::Unauthorized.because("the token has stopped working")
        }
        () = access.manager.stopping.cancelled() => {
            Kind::Unavailable.because("the server is stopping")
        }
    }
}

/// Refuses a setting that we do not know or cannot honour, unless it is empty.
fn refuse_others(others: &BTreeMap<String, Value>) -> Result<()> {
    let empty = [Value::Null, json!([]), json!({}), json!("")];
    match others.iter().find(|(_, value)| !empty.contains(value)) {
        Some((name, _)) => Kind::BadRequest
            .fail(format!("this server cannot honour {}; leave it out", quoted(name))),
        None => Ok(()),
    }
}

fn lifetime(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(300).into())
}

fn timestamp(millis: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(millis) * 1_000_000);
    time.ok().and_then(|it| it.format(&Rfc3339).ok()).unwrap_or("1970-01-01T00:00:00Z".into())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    limit: Option<usize>,
    next_token: Option<i64>,
}

impl Page {
    fn limit(&self) -> usize {
        self.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE)
    }

    /// The first of `found`. `show` gives each with the token for those after it.
    fn of<T>(&self, found: &[T], show: impl Fn(&T) -> (i64, Value)) -> Response {
        let (tokens, shown): (Vec<_>, Vec<_>) = found.iter().take(self.limit()).map(show).unzip();
        Self::answer(tokens.last().copied().filter(|_| found.len() > shown.len()), shown)
    }

    fn answer(next: Option<i64>, shown: Vec<impl Serialize>) -> Response {
        (next.map(|token| [("x-next-token", token.to_string())]), Json(shown)).into_response()
    }
}
