//! Passes HTTP to the ports of sandboxes. Each port has a host name of its own, `PORT-ID.DOMAIN`,
//! so its pages share an origin with nothing else.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bulkhead_plan::Tool;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

pub use super::pass::PASS;
use super::pass::take_pass;
use super::{Origin, Shared, relay};
use crate::error::{Error, Kind, Result};
use crate::manager::{Pass, Sandbox, lock};

/// Less than the five seconds after which Node's servers close an idle connection.
const KEPT_OPEN: Duration = Duration::from_secs(3);
/// For the start of an answer.
const PATIENCE: Duration = Duration::from_secs(300);

type Idle = HashMap<(i64, u16), Vec<(SendRequest<Body>, Instant)>>;

#[derive(Clone, Debug)]
pub struct Proxy {
    manager: Shared,
    idle: Arc<Mutex<Idle>>,
}

fn host(request: &Request) -> Option<&str> {
    relay::host(request.uri(), request.headers())
}

/// The sandbox and the port that a request's host names, under any domain.
pub fn target(request: &Request) -> Option<(String, u16)> {
    let (port, id) = host(request)?.split_once('.')?.0.split_once('-')?;
    let port = port.parse().ok().filter(|_| crate::db::is_id(id))?;
    Some((id.to_ascii_lowercase(), port))
}

pub async fn by_host(State(proxy): State<Proxy>, mut request: Request, next: Next) -> Response {
    match target(&request).filter(|(id, port)| !crate::e2b::takes(&mut request, id, *port)) {
        Some((id, port)) => proxy.serve(&id, port, request).await.into_response(),
        None => next.run(request).await,
    }
}

impl Proxy {
    pub fn new(manager: Shared) -> Self {
        Self { manager, idle: Arc::default() }
    }

    /// Lets a request in if it has a pass to this sandbox's ports, or they are public.
    pub async fn serve(&self, id: &str, port: u16, mut request: Request) -> Result<Response> {
        let own_host = host(&request).map(str::to_owned);
        let (pass, in_url) = take_pass(&mut request, own_host.as_deref()).map_err(bad_url)?;
        let public = self.manager.find(id).filter(|it| it.read(|record| record.public));
        let public = public.filter(|_| !self.manager.settings.private_ports);
        let (sandbox, revoked) = match (public, &pass) {
            (Some(sandbox), _) if sandbox.plan.offers(Tool::Bash) => {
                sandbox.awake().await?;
                (sandbox, CancellationToken::new())
            }
            (_, Some(pass)) => {
                let access = self.manager.access_by_pass(&[Pass::Ports, Pass::Traffic], pass)?;
                if access.id() != id {
                    return Kind::Unauthorized.fail("that token is for another sandbox");
                }
                access.caller.answers_for(request.extensions());
                access.permit(Tool::Bash).await?;
                (access.sandbox, access.caller.revoked().clone())
            }
            _ => return Kind::Unauthorized.fail("this port needs its token, in X-Bulkhead-Token"),
        };
        let secure = request.extensions().get::<Origin>().is_some_and(|it| it.scheme == "https");
        let mut response = self.forward(&sandbox, port, request, revoked).await?;
        let attributes = if secure { "; Secure" } else { "" };
        let cookie = |pass| format!("{PASS}={pass}; Path=/; HttpOnly; SameSite=Strict{attributes}");
        if let Some(Ok(cookie)) = pass.filter(|_| in_url).map(cookie).map(HeaderValue::try_from) {
            response.headers_mut().append(header::SET_COOKIE, cookie);
        }
        Ok(response)
    }

    async fn forward(
        &self,
        sandbox: &Arc<Sandbox>,
        port: u16,
        mut request: Request,
        revoked: CancellationToken,
    ) -> Result<Response> {
        let outer = relay::prepare(&mut request);
        for_the_sandbox(&mut request);
        let failed = |cause: &dyn std::fmt::Display| {
            Kind::BadGateway.because(format!("port {port} of the sandbox gave no answer: {cause}"))
        };
        let key = (sandbox.number, port);
        let (mut response, sender) = loop {
            let reused =
                lock(&self.idle).get_mut(&key).and_then(Vec::pop).map(|(sender, _)| sender);
            let is_new = reused.is_none();
            let mut sender = match reused {
                Some(sender) => sender,
                None => {
                    let opened = http1::handshake(TokioIo::new(sandbox.dial(port).await?)).await;
                    let (sender, connection) = opened.map_err(|cause| failed(&cause))?;
                    tokio::spawn(connection.with_upgrades());
                    sender
                }
            };
            let answer = tokio::time::timeout(PATIENCE, sender.try_send_request(request)).await;
            match answer.map_err(|cause| failed(&cause))? {
                Ok(response) => break (response, sender),
                Err(mut error) => match error.take_message().filter(|_| !is_new) {
                    Some(unsent) => request = unsent,
                    None => return Err(failed(&error.into_error())),
                },
            }
        };
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(self.clone().keep_open(key, sender));
        } else if outer.is_none() {
            return Err(failed(&"it switched protocols unasked"));
        }
        relay::finish(outer, &mut response, revoked);
        for_the_client(response.headers_mut());
        Ok(response.map(Body::new))
    }

    async fn keep_open(self, key: (i64, u16), mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            lock(&self.idle).entry(key).or_default().push((sender, Instant::now()));
            tokio::time::sleep(KEPT_OPEN).await;
            lock(&self.idle).retain(|_, senders| {
                senders.retain(|(_, since)| since.elapsed() < KEPT_OPEN);
                !senders.is_empty()
            });
        }
    }
}

fn bad_url(cause: impl std::fmt::Display) -> Error {
    Kind::BadRequest.because(format!("a bad URL: {cause}"))
}

fn for_the_sandbox(request: &mut Request) {
    let scheme = request.extensions().get::<Origin>().map_or("http", |it| it.scheme);
    let headers = request.headers_mut();
    // An SDK that is pointed at a port may send its key for the server along.
    for name in [HeaderName::from_static("x-api-key"), header::AUTHORIZATION] {
        retain(headers, name, |value| !crate::tokens::holds_key(value));
    }
    headers.insert("x-forwarded-proto", HeaderValue::from_static(scheme));
}

fn for_the_client(headers: &mut HeaderMap) {
    // These would reach beyond this one name, to other sandboxes and the dashboard.
    for name in ["clear-site-data", "alt-svc", "strict-transport-security"] {
        headers.remove(name);
    }
    retain(headers, header::SET_COOKIE, |cookie| {
        let names = cookie.split(';').map(|it| it.split('=').next().unwrap_or(it).trim());
        !names.skip(1).any(|name| name.eq_ignore_ascii_case("domain"))
    });
}

fn retain(headers: &mut HeaderMap, name: HeaderName, keep: impl Fn(&str) -> bool) {
    let all = headers.get_all(&name).iter();
    let kept: Vec<_> =
        all.filter(|it| keep(&String::from_utf8_lossy(it.as_bytes()))).cloned().collect();
    headers.remove(&name);
    kept.into_iter().for_each(|value| _ = headers.append(&name, value));
}
