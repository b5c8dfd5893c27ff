//! What happens around every call: the limit on calls at once, the log, and the metrics.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{Extensions, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::Body as _;
use serde_json::json;
use tokio::sync::Semaphore;

use super::Shared;
use super::metrics::Metrics;
use super::relay::cut_at;
use crate::error::Kind;
use crate::fleet::route::Forwarded;
use crate::manager::Caller;

/// Calls that have not begun their answer.
const MAX_CALLS: usize = 2048;

#[derive(Debug)]
pub struct Watcher {
    pub manager: Shared,
    pub metrics: Metrics,
    calls: Semaphore,
}

/// Who turned out to be behind a request.
#[derive(Clone, Debug, Default)]
pub struct Seen(Arc<OnceLock<(Caller, Arc<()>)>>);

impl Seen {
    pub fn caller(&self) -> Option<&Caller> {
        self.0.get().map(|(caller, _place)| caller)
    }
}

impl Caller {
    /// Has a request logged as this caller's, and its answer cut off if the token stops working.
    pub fn answers_for(&self, request: &Extensions) {
        _ = request.get::<Seen>().map(|seen| seen.0.set((self.clone(), self.place())));
    }
}

impl Watcher {
    pub fn new(manager: Shared) -> Self {
        Self { manager, metrics: Metrics::new(), calls: Semaphore::new(MAX_CALLS) }
    }
}

pub async fn observe(
    State(watcher): State<Arc<Watcher>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (start, seen, method) = (Instant::now(), Seen::default(), request.method().clone());
    request.extensions_mut().insert(seen.clone());
    // A path or a query may hold a secret or a client's text, so only the route is recorded.
    let route = match request.extensions().get::<MatchedPath>() {
        _ if super::ports::target(&request).is_some() => "port".into(),
        Some(route) => route.as_str().to_owned(),
        None => "other".into(),
    };
    let mut response = match watcher.calls.try_acquire() {
        Ok(_place) => next.run(request).await,
        Err(_) => Kind::Unavailable.because("the server has too many calls").into_response(),
    };
    if route != "port" {
        // A sandbox's file must never be taken for a page of this origin.
        let headers = response.headers_mut();
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        let nothing = HeaderValue::from_static("sandbox; default-src 'none'");
        headers.entry(header::CONTENT_SECURITY_POLICY).or_insert(nothing);
        headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    }

    let (status, took) = (response.status().as_u16(), start.elapsed());
    // The pod that answers it counts it under its route.
    let route = response.extensions().get().map_or(route, |Forwarded| "forwarded".into());
    watcher.metrics.count(&route, status, took);
    if !matches!(&*route, "/health" | "/ready") {
        let token = seen.caller().map(Caller::token);
        let line = json!({
            "method": method.as_str().chars().take(16).collect::<String>(),
            "route": route,
            "status": status,
            "micros": took.as_micros() as u64,
            "tenant": token.map(|it| &it.terms.tenant),
            "token": token.map(|it| &it.name),
        });
        watcher.manager.log.write("call", line);
    }
    match seen.caller().filter(|_| response.body().size_hint().exact().is_none()) {
        Some(caller) => {
            let caller = caller.clone();
            let end = async move {
                caller.revoked().cancelled().await;
                "the token has stopped working"
            };
            response.map(|body| cut_at(body, end))
        }
        None => response,
    }
}
