//! The Connect protocol, with JSON: unary calls, and streams of enveloped messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::frames::{END, MAX_MESSAGE, Unreadable, envelope, take_message};
use crate::error::{Error, Kind, Result, quoted};
use crate::manager::Access;

const STREAM: &str = "application/connect+json";
/// The SDKs ask for one every 50 seconds.
const PING: Duration = Duration::from_secs(30);
/// A client's stream has pings too.
const PATIENCE: Duration = Duration::from_secs(300);

/// An error as Connect has it.
#[derive(Debug)]
pub struct Fault(StatusCode, Value);

impl Fault {
    fn new(status: StatusCode, code: &str, message: &str) -> Self {
        Self(status, json!({"code": code, "message": message}))
    }

    pub fn late() -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded", "the call's timeout has passed")
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind {
            Kind::BadRequest | Kind::TooLarge => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Kind::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Kind::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
            Kind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Kind::Exists => (StatusCode::CONFLICT, "already_exists"),
            Kind::Refused | Kind::NoSpace => (StatusCode::BAD_REQUEST, "failed_precondition"),
            Kind::TooSlow => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            Kind::RateLimited | Kind::Quota => {
                (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted")
            }
            Kind::NoSandbox
            | Kind::Paused
            | Kind::BadGateway
            | Kind::Unavailable
            | Kind::PodUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self::new(status, code, super::reworded(&error))
    }
}

/// The error of a call, which streams or does not.
pub fn form(request: &HeaderMap) -> fn(&Error) -> Response {
    if request.get(header::CONTENT_TYPE).is_some_and(|it| it == STREAM) {
        return |error| once(Err(error.clone()));
    }
    |error| {
        let Fault(status, body) = error.clone().into();
        error.respond((status, axum::Json(body)))
    }
}

/// The messages that a client streams.
pub struct Messages {
    body: BodyDataStream,
    buffer: BytesMut,
}

impl Messages {
    pub fn new(body: Body) -> Self {
        Self { body: body.into_data_stream(), buffer: BytesMut::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = take_message(&mut self.buffer).map_err(unreadable)? {
                let bad = |cause| {
                    Kind::BadRequest.fail(format!("bad JSON: {}", quoted(&format!("{cause}"))))
                };
                return serde_json::from_slice(&message).map(Some).or_else(bad);
            }
            match timeout(PATIENCE, self.body.next()).await {
                Ok(Some(Ok(bytes))) => self.buffer.put(bytes),
                Ok(None) if self.buffer.is_empty() => return Ok(None),
                Ok(_) => return Kind::BadRequest.fail("the stream ends within a message"),
                Err(_) => return Kind::TooSlow.fail("the stream has stalled for five minutes"),
            }
        }
    }

    /// The request of a call whose answer is a stream.
    pub async fn only<T: DeserializeOwned>(body: Body) -> Result<T> {
        Self::new(body).next().await?.ok_or_else(|| Kind::BadRequest.because("there is no message"))
    }
}

fn unreadable(why: Unreadable) -> Error {
    match why {
        Unreadable::Compressed => {
            Kind::BadRequest.because("send Connect messages as JSON, without compression")
        }
        Unreadable::TooLarge => {
            Kind::TooLarge.because(format!("a message may have {} MiB", MAX_MESSAGE >> 20))
        }
    }
}

fn end(fault: Option<Fault>) -> Bytes {
    envelope(END, &fault.map_or_else(|| json!({}), |fault| json!({"error": fault.1})))
}

/// How long the client allows for a call.
pub fn deadline(headers: &HeaderMap) -> Result<Option<Duration>> {
    let Some(text) = headers.get("connect-timeout-ms") else { return Ok(None) };
    match text.to_str().ok().filter(|it| it.len() <= 10).and_then(|it| it.parse().ok()) {
        Some(millis) => Ok((millis > 0).then(|| Duration::from_millis(millis))),
        None => Kind::BadRequest.fail("Connect-Timeout-Ms must be a number of up to ten digits"),
    }
}

/// The answer to a streaming call that has one message, or only an error.
pub fn once(answer: Result<Value>) -> Response {
    let body = match answer {
        Ok(message) => [envelope(0, &message), end(None)].concat(),
        Err(error) => end(Some(error.into())).into(),
    };
    ([(header::CONTENT_TYPE, STREAM)], body).into_response()
}

/// Streams `messages` up to the first error, with `ping` in each silence.
pub fn respond(
    access: Access,
    allowed: Option<Duration>,
    ping: Value,
    messages: impl Stream<Item = Result<Value, Fault>> + Send + 'static,
) -> Response {
    let deadline = allowed.map(|it| Instant::now() + it);
    let state = Some((Box::pin(messages), access, envelope(0, &ping)));
    let frames = stream::unfold(state, move |state| async move {
        let (mut messages, access, ping) = state?;
        let next = tokio::select! {
            biased;
            error = super::cut_off(&access) => Some(Err(error.into())),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                Some(Err(Fault::late()))
            }
            next = messages.next() => next.map(|it| it.map(|message| envelope(0, &message))),
            () = sleep(PING) => Some(Ok(ping.clone())),
        };
        Some(match next {
            Some(Ok(frame)) => (frame, Some((messages, access, ping))),
            last => (end(last.and_then(Result::err)), None),
        })
    });
    let body = Body::from_stream(frames.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, STREAM)], body).into_response()
}
