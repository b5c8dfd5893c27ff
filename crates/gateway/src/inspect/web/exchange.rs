//! One request and its response: judge, swap, record, send, scrub.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use bulkhead_plan::host::Host;
use bulkhead_plan::request::RequestRule;
use bulkhead_vault::{Lease, Value};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};
use tokio::sync::{Mutex, OwnedSemaphorePermit};

use super::Failure;
use super::download::{self, Reply};
use super::upload::Upload;
use crate::connection::refused;
use crate::http::Refusal;
use crate::inspect::{Session, rules};
use crate::logins::Visit;
use crate::secrets::sigv4::{Signed, Style};
use crate::secrets::swap::{self, Place};
use crate::{proxy, secrets};

/// Frameworks take these for the method, so they are judged as one too.
const OTHER_METHOD: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// And these for the path.
const OTHER_PATH: [&str; 2] = ["x-original-url", "x-rewrite-url"];

pub enum Sender {
    Http1(Mutex<http1::SendRequest<Upload>>),
    Http2(http2::SendRequest<Upload>),
}

/// Whether an HTTP/1 connection turns into a WebSocket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Switch {
    No,
    Asked,
    Done,
}

/// The exchanges of one connection.
pub struct Exchanges {
    pub session: Session,
    sender: Sender,
    /// What the guard refused, until that is answered.
    pub refusal: Cell<Option<Refusal>>,
    pub switch: Cell<Switch>,
}

/// A request that may go out.
struct Admitted {
    turn: OwnedSemaphorePermit,
    /// The secrets whose values it carries.
    used: Vec<Arc<Lease>>,
    visit: Option<Visit>,
}

/// Why a request does not go out. The event has the details.
enum Stop {
    Refused(Reason),
    Failed(Failure),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Exchanges {
    pub fn new(session: Session, sender: Sender) -> Self {
        Self { session, sender, refusal: Cell::new(None), switch: Cell::new(Switch::No) }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Result<Response<Reply>, Failure> {
        let connection = &self.session.connection;
        let (mut head, body) = request.into_parts();
        if head.version != Version::HTTP_2 && !head.headers.contains_key(header::HOST) {
            return self.refuse_unread().ok_or_else(|| refused().into());
        }
        let target = head.uri.path_and_query().map_or("", |target| target.as_str());
        let mut event = connection.request(head.method.as_str(), target);
        let mut body = Upload::new(body, connection);
        let outcome = match self.admit(&mut head, &mut body, &mut event).await {
            Ok(admitted) => self.pass(Request::from_parts(head, body), admitted).await,
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Refused(reason)) => {
                if head.version == Version::HTTP_2 {
                    body.discard();
                }
                return Ok(self.refuse(event, reason));
            }
        };
        // The guard may have cut the body short.
        outcome.or_else(|error| self.refuse_unread().ok_or(error))
    }

    /// Records what the guard refused if its turn never came.
    pub fn record_unanswered(&self) {
        self.refuse_unread();
    }

    /// Decides a request, records it, and makes its head ready to go out.
    async fn admit(
        &self,
        head: &mut Parts,
        body: &mut Upload,
        event: &mut Event,
    ) -> Result<Admitted, Stop> {
        let connection = &self.session.connection;
        let turn = connection.shared.exchanges.clone().try_acquire_owned();
        let turn = turn.map_err(|_| Stop::Refused(Reason::TooManyConnections))?;
        if head.version == Version::HTTP_2 {
            self.check_authority(head).map_err(|Refusal { reason, claimed }| {
                event.claimed = claimed;
                Stop::Refused(reason)
            })?;
        }
        let reason = self.judge(head, event)?;
        let mut handles = swap::find(head, &connection.shared.setup.secrets);
        let signature = self.signature(head, body).await?;
        handles.extend(signature.iter().map(|(lease, ..)| (lease.clone(), Place::Signature)));
        if self.session.bound.may_echo() {
            download::ask_for_readable(&mut head.headers);
        }
        self.swap(head, &handles, signature, event).await?;
        let visit = self.log_in(head, event)?;
        self.address_to_proxy(head).ok_or(Stop::Refused(Reason::BadRequest))?;

        let recorded = connection.decide_on(event.clone(), Decision::allow(reason, None))
            && handles.iter().all(|(lease, place)| {
                let swapped = self.swaps(lease, place);
                let reason = if swapped { Reason::Bound } else { Reason::Misplaced };
                secrets::record(connection, lease, &place.to_string(), reason)
            });
        if !recorded {
            return Err(refused().into());
        }

        handles.retain(|(lease, place)| self.swaps(lease, place));
        Ok(Admitted { turn, used: handles.into_iter().map(|(lease, _)| lease).collect(), visit })
    }

    async fn pass(
        &self,
        request: Request<Upload>,
        admitted: Admitted,
    ) -> Result<Response<Reply>, Failure> {
        let wants_websocket = request.headers().contains_key(header::UPGRADE);
        self.switch.set(if wants_websocket { Switch::Asked } else { Switch::No });
        let mut response = self.send(request).await?;
        self.note_status(&response, &admitted.used)?;
        if let Some(visit) = admitted.visit
            && let Err(problem) = visit.end(response.headers_mut()).await
        {
            let connection = &self.session.connection;
            let mut event = connection.event(Kind::Secret);
            event.error = Some(problem);
            connection.decide_on(event, Decision::refuse(Reason::NotSaved, None));
        }
        Ok(download::pass(response, &self.session.bound, admitted.turn)?)
    }

    /// The guard does this for HTTP/1.
    fn check_authority(&self, head: &Parts) -> Result<(), Refusal> {
        if head.method == Method::CONNECT {
            return Err(Reason::Tunnel.into());
        }
        if head.uri.scheme_str().is_some_and(|scheme| scheme != "https")
            || !head.uri.path().starts_with('/')
        {
            return Err(Reason::BadRequest.into());
        }
        let hosts = head.headers.get_all(header::HOST).iter().map(HeaderValue::as_bytes);
        let authority = head.uri.authority().ok_or(Reason::NoName)?.as_str().as_bytes();
        hosts.chain([authority]).try_for_each(|name| self.session.origin.check(name))
    }

    /// Applies the request rules, and returns the ground on which they allow the request.
    fn judge(&self, head: &Parts, event: &mut Event) -> Result<Reason, Stop> {
        let Session { connection, origin, .. } = &self.session;
        let all: Vec<_> = connection.shared.plan().rules_for(&origin.host, origin.port).collect();
        if all.is_empty() {
            return Ok(Reason::SameName);
        }
        if OTHER_PATH.iter().any(|name| head.headers.contains_key(*name)) {
            return Err(Stop::Refused(Reason::BadPath));
        }
        let lines = OTHER_METHOD.iter().flat_map(|name| head.headers.get_all(*name));
        let query = head.uri.query().into_iter().flat_map(|query| query.split('&'));
        let mut methods: Vec<_> = lines.map(|line| line.to_str().unwrap_or_default()).collect();
        methods.extend(query.filter_map(|item| item.strip_prefix("_method=")));
        if methods.len() > 1 || !methods.concat().bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return Err(Stop::Refused(Reason::BadRequest));
        }
        for method in methods.into_iter().chain([head.method.as_str()]) {
            let outcome = rules::judge(&all, method, head.uri.path());
            let (Ok(rule) | Err((_, rule))) = outcome;
            event.request_rule = rule.map(RequestRule::to_string);
            outcome.map_err(|(reason, _)| Stop::Refused(reason))?;
        }
        Ok(if event.request_rule.is_some() { Reason::RequestRule } else { Reason::SameName })
    }

    /// Whether the value takes the handle's place.
    fn swaps(&self, lease: &Arc<Lease>, place: &Place) -> bool {
        self.session.origin.tls && self.session.bound.has(lease) && place.carries(lease.secret())
    }

    /// The secret whose handle signed the request, if it has an AWS signature.
    async fn signature(
        &self,
        head: &Parts,
        body: &mut Upload,
    ) -> Result<Option<(Arc<Lease>, Signed, Style)>, Stop> {
        let leases = &self.session.bound.leases;
        let Some(mut signed) = Signed::read(head).filter(|_| !leases.is_empty()) else {
            return Ok(None);
        };
        if signed.payload.is_none() {
            signed.hash(body.buffer().await?.ok_or(Stop::Refused(Reason::Unusable))?);
        }
        let made =
            |lease: &Arc<Lease>| Some((lease.clone(), signed.made_with(head, lease.handle())?));
        match leases.iter().find_map(made) {
            Some(_) if signed.signs_chunks() => Err(Stop::Refused(Reason::Unusable)),
            found => Ok(found.map(|(lease, style)| (lease, signed, style))),
        }
    }

    /// Puts the values in. Each secret is charged once, however many places it has.
    async fn swap(
        &self,
        head: &mut Parts,
        handles: &[(Arc<Lease>, Place)],
        signature: Option<(Arc<Lease>, Signed, Style)>,
        event: &mut Event,
    ) -> Result<(), Stop> {
        let mut values: Vec<(&Arc<Lease>, Value)> = Vec::new();
        for (lease, place) in handles.iter().filter(|(lease, place)| self.swaps(lease, place)) {
            let mut stop = |reason| {
                event.secret = Some(lease.secret().name.clone());
                Stop::Refused(reason)
            };
            let known = values.iter().position(|(other, _)| Arc::ptr_eq(other, lease));
            let index = known.unwrap_or(values.len());
            if known.is_none() {
                values.push((lease, secrets::spend(lease).await.map_err(&mut stop)?));
            }
            let value = &values[index].1;
            let put = match (place, &signature) {
                // It is the last place, so it signs what the others have left.
                (Place::Signature, Some((_, signed, style))) => {
                    signed.sign_again(head, value.expose(), *style)
                }
                _ => swap::put(head, place, lease.handle(), value, &self.session.bound),
            };
            put.ok_or_else(|| stop(Reason::Unusable))?;
        }
        Ok(())
    }

    /// Adds the cookies of the host's login, if it has one. They never go out in the clear.
    fn log_in(&self, head: &mut Parts, event: &mut Event) -> Result<Option<Visit>, Stop> {
        let Session { origin, bound, .. } = &self.session;
        let (Some(jar), Host::Name(host), true) = (&bound.jar, &origin.host, origin.tls) else {
            return Ok(None);
        };
        let name = &jar.login().name;
        let visit = Visit::begin(jar, host, head).map_err(|reason| {
            event.secret = Some(format!("the login {name}"));
            Stop::Refused(reason)
        })?;
        event.login = visit.is_logged_in.then(|| name.clone());
        Ok(Some(visit))
    }

    fn address_to_proxy(&self, head: &mut Parts) -> Option<()> {
        let Some(proxy) = &self.session.forward else { return Some(()) };
        let target = head.uri.path_and_query().filter(|it| it.as_str().starts_with('/'))?;
        head.uri = format!("http://{}{target}", self.session.origin.host).try_into().ok()?;
        head.headers.remove(header::PROXY_AUTHORIZATION);
        if let Some(credentials) = &proxy.credentials {
            let line = swap::sensitive(format!("Basic {}", credentials.expose()))?;
            head.headers.insert(header::PROXY_AUTHORIZATION, line);
        }
        Some(())
    }

    async fn send(&self, request: Request<Upload>) -> Result<Response<Incoming>, Failure> {
        match &self.sender {
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                Ok(sender.send_request(request).await?)
            }
            Sender::Http2(sender) => {
                let sent = sender.clone().try_send_request(request).await;
                sent.map_err(|mut error| match error.take_message() {
                    // It never went out, so the client may repeat it on a new connection.
                    Some(_) => h2::Error::from(h2::Reason::REFUSED_STREAM).into(),
                    None => error.into_error().into(),
                })
            }
        }
    }

    fn note_status(&self, response: &Response<Incoming>, used: &[Arc<Lease>]) -> io::Result<()> {
        let asked = self.switch.replace(Switch::No) == Switch::Asked;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                let upgrade = response.headers().get(header::UPGRADE);
                if !asked
                    || !upgrade.is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
                {
                    return Err(io::Error::other("the server switched to an unknown protocol"));
                }
                used.iter().for_each(|lease| self.session.in_use.add(lease));
                if let Some(jar) = &self.session.bound.jar {
                    _ = self.session.in_use.jar.set(jar.clone());
                }
                self.switch.set(Switch::Done);
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED if self.session.forward.is_some() => {
                proxy::report(&self.session.connection, proxy::WRONG_PASSWORD.into());
                return Err(refused());
            }
            _ => {}
        }
        Ok(())
    }

    fn refuse_unread(&self) -> Option<Response<Reply>> {
        let Refusal { reason, claimed } = self.refusal.take()?;
        let mut event = self.session.connection.event(Kind::Request);
        event.claimed = claimed;
        Some(self.refuse(event, reason))
    }

    /// Records a refusal, and makes the response that explains it to the agent.
    fn refuse(&self, event: Event, reason: Reason) -> Response<Reply> {
        let Session { connection, origin, .. } = &self.session;
        let mut text = origin.explain(&event, reason);
        if reason == Reason::NoRequestRule {
            let rules = connection.shared.plan().rules_for(&origin.host, origin.port);
            text += "The rules for this host are:\n";
            text.extend(rules.map(|rule| format!("  {rule}\n")));
        }
        connection.decide_on(event, Decision::refuse(reason, None));
        // Clients wait and try again after a 429, which is just what a rate calls for.
        let is_early = reason == Reason::RateLimited;
        Reply::text(
            if is_early { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::FORBIDDEN },
            text,
        )
    }
}
