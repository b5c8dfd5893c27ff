//! One port for every protocol.

mod extract;
mod listen;
mod metrics;
mod observe;
mod pass;
pub mod ports;
pub mod relay;
mod unread;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;

pub use self::extract::{Json, Path, Query, body_chunks, whole_body};
pub use self::listen::{Origin, Server};
pub use self::unread::linger;
use crate::error::{Error, Kind};
use crate::manager::Manager;
use crate::{api, e2b, fleet};

/// What every handler can take as its `State`.
pub type Shared = Arc<Manager>;

fn router(manager: &Shared) -> Router {
    let watcher = Arc::new(observe::Watcher::new(manager.clone()));
    let own = Router::new()
        .route("/health", get(health).layer(from_fn_with_state(manager.clone(), e2b::health)))
        .route("/ready", get(crate::ready::show))
        .route("/metrics", get(metrics::show).with_state(watcher.clone()))
        .merge(api::routes(manager))
        .merge(crate::dashboard::pages())
        .merge(crate::mcp::routes())
        .merge(e2b::routes())
        .fallback(async || Kind::NotFound.because("there is no such route; see /v1/openapi.json"))
        .with_state(manager.clone());
    // A sandbox's own name reaches none of the routes above, but for E2B's that are inside one.
    own.layer(from_fn_with_state(ports::Proxy::new(manager.clone()), ports::by_host))
        .layer(from_fn_with_state(manager.clone(), fleet::route::route))
        .layer(from_fn_with_state(watcher, observe::observe))
        .layer(from_fn(unread::close_if_unread))
}

async fn health(State(manager): State<Shared>) -> Response {
    match manager.stopping.is_cancelled() {
        true => Kind::Unavailable.because("the server is stopping").into_response(),
        false => axum::Json(json!({"status": "ok"})).into_response(),
    }
}

impl Error {
    /// Adds the headers that go with it to an adapter's own form of it.
    pub(crate) fn respond(&self, response: impl IntoResponse) -> Response {
        let mut response = response.into_response();
        if let Some(seconds) = self.kind.retry_after() {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        if response.status() == StatusCode::UNAUTHORIZED {
            let scheme = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, scheme);
        }
        response
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        // An adapter finds it among the extensions, to put it in its own form.
        let (status, failure) = (self.kind.status_and_code().0, api::Failure::of(&self));
        self.respond((status, axum::Extension(self.clone()), axum::Json(failure)))
    }
}
