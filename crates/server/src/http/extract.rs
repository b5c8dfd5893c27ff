//! Reads the parts of a request, within limits and with errors in our own form.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bulkhead_plan::text::Printable;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Shared;
use super::observe::Seen;
use crate::error::{Error, Kind, Result};
use crate::manager::{Access, Caller};

const MAX_JSON_BYTES: usize = 8 << 20;
const JSON_PATIENCE: Duration = Duration::from_secs(60);

/// A JSON body, whatever its content type says. An empty one is `{}`.
#[derive(Debug)]
pub struct Json<T>(pub T);

#[derive(Debug)]
pub struct Query<T>(pub T);

#[derive(Debug)]
pub struct Path<T>(pub T);

fn bad(what: &str, cause: &str) -> Error {
    let cause: String = cause.chars().take(500).collect();
    Kind::BadRequest.because(format!("{what}: {}", Printable(&cause)))
}

/// A body that is to be JSON, within its limits.
pub async fn whole_body(body: Body) -> Result<Bytes> {
    let too_large = || Kind::TooLarge.because("a JSON body may have 8 MiB");
    if body.size_hint().lower() > MAX_JSON_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(JSON_PATIENCE, Limited::new(body, MAX_JSON_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => Err(bad("the body is incomplete", &cause.to_string())),
        Err(_) => Kind::TooSlow.fail("the body took more than a minute"),
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = whole_body(request.into_body()).await?;
        let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            [] => b"{}",
            // A struct would take an array too, by the order of its fields.
            [b'[', ..] => return Kind::BadRequest.fail("the body must be a JSON object"),
            text => text,
        };
        serde_json::from_slice(text).map(Self).map_err(|it| bad("bad JSON", &it.to_string()))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|it| Self(it.0)).map_err(|it| bad("a bad query", &it.body_text()))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|it| Self(it.0)).map_err(|it| bad("a bad path", &it.body_text()))
    }
}

fn key(headers: &HeaderMap) -> Option<&str> {
    let bearer = || {
        let (scheme, key) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(key)
    };
    headers.get("x-api-key").and_then(|it| it.to_str().ok()).or_else(bearer).map(str::trim)
}

impl FromRequestParts<Shared> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, manager: &Shared) -> Result<Self> {
        if let Some(caller) = parts.extensions.get::<Seen>().and_then(Seen::caller) {
            return Ok(caller.clone());
        }
        let missing =
            "this needs a token in `Authorization: Bearer`; `bulkhead token create` makes one";
        let key = key(&parts.headers).ok_or_else(|| Kind::Unauthorized.because(missing))?;
        manager.authenticate(key).inspect(|caller| caller.answers_for(&parts.extensions))
    }
}

/// The sandbox that the route's `{id}` names.
impl FromRequestParts<Shared> for Access {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, manager: &Shared) -> Result<Self> {
        let caller = Caller::from_request_parts(parts, manager).await?;
        let named = RawPathParams::from_request_parts(parts, manager).await.ok();
        let id = named.iter().flatten().find(|(name, _)| *name == "id");
        manager.access(&caller, id.map_or("", |(_, id)| id))
    }
}

/// A body of any length, until `caller`'s token stops working.
pub fn body_chunks(body: Body, caller: &Caller) -> impl Stream<Item = Result<Bytes>> + use<> {
    let revoked = caller.revoked().clone();
    let chunks = TryStreamExt::map_err(body.into_data_stream(), |it| {
        bad("the body is incomplete", &it.to_string())
    });
    chunks.and_then(move |chunk| match revoked.is_cancelled() {
        true => std::future::ready(Kind::Unauthorized.fail("the token has stopped working")),
        false => std::future::ready(Ok(chunk)),
    })
}
