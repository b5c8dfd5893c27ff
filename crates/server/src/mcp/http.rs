//! Streamable HTTP, at `/mcp`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::Response;
use axum::routing::any;
use axum::{Extension, Router};
use futures_util::StreamExt;
use hyper::body::Body as _;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;

use super::session::Session;
use super::{Handler, MAX_MESSAGE, Tools};
use crate::error::{Kind, Result};
use crate::http::{Query, Shared, body_chunks};
use crate::manager::{Caller, lock};

/// For one token.
const MAX_SESSIONS: usize = 256;
const BODY_PATIENCE: Duration = Duration::from_secs(60);

/// By token, so that no token can name another's session.
type Sessions = Arc<Mutex<HashMap<i64, Arc<LocalSessionManager>>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    sandbox: Option<String>,
}

pub(crate) fn routes() -> Router<Shared> {
    Router::new().route("/mcp", any(answer)).layer(Extension(Sessions::default()))
}

async fn answer(
    State(manager): State<Shared>,
    Extension(all): Extension<Sessions>,
    caller: Caller,
    Query(Named { sandbox }): Query<Named>,
    request: Request,
) -> Result<Response> {
    let fresh = || {
        let mut sessions = LocalSessionManager::default();
        sessions.session_config.keep_alive = Some(manager.settings.mcp_idle);
        Arc::new(sessions)
    };
    let sessions = lock(&all).entry(caller.token().id).or_insert_with(fresh).clone();
    if request.method() == Method::POST
        && !request.headers().contains_key("mcp-session-id")
        && sessions.sessions.read().await.len() >= MAX_SESSIONS
    {
        return Kind::Quota
            .fail(format!("a token may have {MAX_SESSIONS} MCP sessions; close one"));
    }
    let stopping = manager.stopping.clone().cancelled_owned();
    let response = match sandbox {
        Some(id) => {
            let access = manager.access(&caller, &id)?;
            serve(move || access.clone(), sessions, &caller, request).await
        }
        None => {
            let owner = caller.clone();
            serve(move || Session::new(&manager, &owner), sessions, &caller, request).await
        }
    };
    // A client holds a stream open for as long as it lives, which must not delay a stop.
    Ok(response.map(|body| match body.size_hint().exact() {
        None => Body::from_stream(body.into_data_stream().take_until(stopping)),
        Some(_) => body,
    }))
}

/// `tools` is called for each new session, and for each request that has none.
async fn serve<T: Tools>(
    tools: impl Fn() -> T + Send + Sync + 'static,
    sessions: Arc<LocalSessionManager>,
    caller: &Caller,
    request: Request,
) -> Response {
    // The token keeps a rebound name out. No page is an MCP client, so any `Origin` is refused.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .enforce_origin_validation()
        .with_max_request_body_bytes(MAX_MESSAGE)
        .with_cancellation_token(caller.revoked().child_token());
    let deadline = tokio::time::sleep(BODY_PATIENCE);
    let request =
        request.map(|body| Body::from_stream(body_chunks(body, caller).take_until(deadline)));
    let service = StreamableHttpService::new(move || Ok(Handler(tools())), sessions, config);
    service.handle(request).await.map(Body::new)
}
