//! Finds the pod that a call is for.
//!
//! This decides only where a call goes. The pod that takes it checks its token as usual.

use std::convert::Infallible;

use axum::Router;
use axum::extract::{MatchedPath, RawQuery, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::sync::Semaphore;
use tower::ServiceExt;

use super::Fleet;
pub use super::peer::Forwarded;
use super::peer::HOPS;
use crate::error::{Kind, Result};
use crate::http::{Json, Path, Shared, linger, ports};
use crate::manager::lock;
use crate::{db, e2b, handover};

/// Asks a pod for its own part of a list.
pub(super) const PART: HeaderName = HeaderName::from_static("bulkhead-part");
const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
/// A call goes to the pod that made its sandbox, and on from there if that has just moved.
const MAX_HOPS: u16 = 3;
/// Anyone can send a signed URL, and every pod has to look at it. So few are asked about at once.
static SEARCHES: Semaphore = Semaphore::const_new(4);

/// Among the extensions of a client's call that has come through another pod.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Passed {
    hops: u16,
    pub is_part: bool,
}

/// What the peers' port serves. A call that was passed on reaches only `public`.
pub fn for_peers(manager: &Shared, public: Router) -> Router {
    let own = super::peer_routes().with_state(manager.clone());
    let serve = move |mut request: Request| {
        let headers = request.headers_mut();
        let hops = headers.remove(HOPS).map(|it| it.to_str().ok()?.parse().ok());
        let is_part = headers.remove(PART).is_some();
        let Some(hops) = hops else { return own.clone().oneshot(request) };
        request.extensions_mut().insert(Passed { hops: hops.unwrap_or(MAX_HOPS), is_part });
        public.clone().oneshot(request)
    };
    Router::new().fallback_service(tower::service_fn::<_>(serve).map_err(|it: Infallible| it))
}

enum Goal {
    Here,
    /// Makes a sandbox, or an MCP session that will.
    New,
    Sandbox(String),
    /// The pod with this tag has the MCP session.
    Session(String),
    /// A signed URL, which does not name its sandbox.
    Signed,
}

fn route_of(request: &Request) -> &str {
    request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str)
}

fn goal(request: &Request) -> Goal {
    if let Some((id, _)) = ports::target(request) {
        return Goal::Sandbox(id);
    }
    let (route, uri, headers) = (route_of(request), request.uri(), request.headers());
    let in_query = |wanted: &str| {
        let mut pairs = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        pairs.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
    };
    let posts = request.method() == Method::POST;
    if let Some((start, _)) = route.split_once("{id}").filter(|it| it.0.ends_with("/sandboxes/")) {
        let id = uri.path().get(start.len()..).and_then(|it| it.split('/').next());
        return Goal::Sandbox(id.unwrap_or_default().into());
    }
    match route {
        "/v1/sandboxes" | "/v2/sandboxes" | "/sandboxes" if posts => Goal::New,
        "/v1/agents" | "/v1/denials" => in_query("sandbox").map_or(Goal::Here, Goal::Sandbox),
        "/mcp" => match (session(headers), in_query("sandbox")) {
            (Some((tag, _)), _) => Goal::Session(tag.into()),
            (None, Some(id)) => Goal::Sandbox(id),
            (None, None) if posts => Goal::New,
            (None, None) => Goal::Here,
        },
        _ if !e2b::is_inside(route) => Goal::Here,
        _ => match e2b::sandbox_of(headers) {
            Some(id) => Goal::Sandbox(id.into()),
            None if in_query("signature").is_some() => Goal::Signed,
            None => Goal::Here,
        },
    }
}

/// A session's id is its pod's tag, a dot, and what that pod calls it.
fn session(headers: &HeaderMap) -> Option<(&str, &str)> {
    headers.get(SESSION)?.to_str().ok()?.split_once('.')
}

/// The layer around every route of a server.
pub async fn route(State(manager): State<Shared>, request: Request, next: Next) -> Response {
    let Some(fleet) = &manager.fleet else { return next.run(request).await };
    let (form, is_mcp) = (e2b::form_of(&request), route_of(&request) == "/mcp");
    let is_mcp = is_mcp && ports::target(&request).is_none();
    let mut response = match fleet.steer(&manager, request, next, is_mcp).await {
        Ok(response) => response,
        Err(error) => return form.map_or_else(|| error.clone().into_response(), |it| it(&error)),
    };
    if is_mcp && response.extensions().get::<Forwarded>().is_none() {
        let own = response.headers().get(SESSION).and_then(|it| it.to_str().ok());
        let id = own.and_then(|it| HeaderValue::try_from(format!("{}.{it}", fleet.tag)).ok());
        id.and_then(|id| response.headers_mut().insert(SESSION, id));
    }
    response
}

impl Fleet {
    async fn steer(
        &self,
        manager: &Shared,
        mut request: Request,
        next: Next,
        is_mcp: bool,
    ) -> Result<Response> {
        let goal = goal(&request);
        let is_probe = matches!((&goal, route_of(&request)), (Goal::Here, "/health" | "/ready"));
        if let Some(reason) = lock(&self.troubles).outside.as_ref().filter(|_| !is_probe) {
            return Kind::Unavailable.fail(reason);
        }
        request.headers_mut().remove(PART);
        let Passed { hops, is_part } = request.extensions().get().copied().unwrap_or_default();
        if hops > 0 {
            // A reset would reach the other pod before a refusal does.
            request = linger(request).await;
        }
        let pod = match goal {
            _ if is_part => None,
            Goal::New if hops == 0 => return self.place(manager, request, next).await,
            Goal::New => self.check_ready().map(|()| None)?,
            Goal::Sandbox(id) => self.locate(manager, &id).await?,
            // To MCP's clients, an unknown session means "start another".
            Goal::Session(tag) => self.members.maker(&tag).filter(|it| self.members.is_alive(it)),
            Goal::Signed if hops == 0 => {
                let query = request.uri().query().unwrap_or_default().to_owned();
                self.signer(manager, request.method().clone(), query).await
            }
            Goal::Signed | Goal::Here => None,
        };
        match pod.filter(|it| *it != self.pod) {
            Some(pod) if hops < MAX_HOPS => Ok(self.forward(&pod, request, hops + 1).await?),
            Some(_) => Kind::Unavailable.fail("the sandbox is moving to another pod; try again"),
            None => {
                let own = session(request.headers()).filter(|_| is_mcp);
                let own = own.and_then(|(_, id)| HeaderValue::from_str(id).ok());
                own.and_then(|id| request.headers_mut().insert(SESSION, id));
                Ok(next.run(request).await)
            }
        }
    }

    /// `None` leaves it to this pod's routes, which say if there is no such sandbox.
    async fn locate(&self, manager: &Shared, id: &str) -> Result<Option<String>> {
        handover::settled(manager, id).await;
        if manager.find(id).is_some() || !db::is_id(id) {
            return Ok(None);
        }
        match handover::holder(manager, id).await?.or_else(|| self.members.maker(id)) {
            None if !self.members.hears() => Kind::Unavailable
                .fail("this pod cannot reach the API server, and knows of no such sandbox"),
            pod => Ok(pod),
        }
    }

    async fn signer(&self, manager: &Shared, method: Method, query: String) -> Option<String> {
        if e2b::is_signed_here(manager, method.as_str(), &query).await {
            return None;
        }
        let _turn = SEARCHES.acquire().await;
        let answers = self.fetch_all(&format!("/peer/signed/{method}?{query}")).await;
        answers.into_iter().find(|(_, it)| matches!(it, Ok(true))).map(|(pod, _)| pod.name)
    }
}

/// Whether a sandbox of this pod's has signed a URL.
pub(super) async fn signed(
    State(manager): State<Shared>,
    Path(method): Path<String>,
    RawQuery(query): RawQuery,
) -> Json<bool> {
    Json(e2b::is_signed_here(&manager, &method, &query.unwrap_or_default()).await)
}
