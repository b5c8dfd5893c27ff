//! Who calls, and what they have sent.

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;

use super::{Named, USER};
use crate::error::{Error, Kind, Result, quoted};
use crate::http::{Json, Origin, Shared, relay};
use crate::manager::{Access, HOME, Manager, Pass};

pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const SANDBOX_ID: &str = "e2b-sandbox-id";

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The sandbox that a request names, by its host or a header. Not every SDK names one.
pub fn named(parts: &Parts) -> Option<&str> {
    parts.extensions.get::<Named>().map(|it| &*it.0).or_else(|| text(&parts.headers, SANDBOX_ID))
}

/// The sandbox that a request says it is for. An access token starts with that one's id.
pub fn sandbox_of(headers: &HeaderMap) -> Option<&str> {
    let passes = [ACCESS_TOKEN, TRAFFIC_TOKEN].into_iter().filter_map(|it| text(headers, it));
    text(headers, SANDBOX_ID).or_else(|| passes.filter_map(|it| it.split('.').next()).next())
}

/// What the sandbox's access token opens.
pub fn inside(manager: &Manager, parts: &Parts) -> Result<Access> {
    by_pass(manager, parts, Pass::Inside, ACCESS_TOKEN)
}

pub fn by_pass(manager: &Manager, parts: &Parts, pass: Pass, header: &str) -> Result<Access> {
    let missing = || Kind::Unauthorized.because("the call needs the sandbox's access token");
    let access =
        manager.access_by_pass(&[pass], text(&parts.headers, header).ok_or_else(missing)?)?;
    if named(parts).is_some_and(|id| id != access.id()) {
        return Kind::Unauthorized.fail("the access token is another sandbox's");
    }
    super::check_alive(&access)?;
    access.caller.answers_for(&parts.extensions);
    let basic = text(&parts.headers, header::AUTHORIZATION.as_str());
    let login = basic.and_then(|it| BASE64_STANDARD.decode(it.strip_prefix("Basic ")?).ok());
    let login = String::from_utf8_lossy(login.as_deref().unwrap_or_default());
    check_user(login.split(':').next().unwrap_or_default()).map(|()| access)
}

pub fn check_user(name: &str) -> Result<()> {
    match name {
        "" | USER => Ok(()),
        _ => Kind::BadRequest.fail(format!(
            "cannot act as {}: a Bulkhead sandbox has no root, and only the user `{USER}`; \
             put what needs root into an image, with `bulkhead image build`",
            quoted(name)
        )),
    }
}

/// A folder to start in, without its `~`.
pub fn folder(path: Option<String>) -> Option<String> {
    let path = path.filter(|it| !it.is_empty())?;
    let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    Some(rest.map(|rest| format!("{HOME}{rest}")).unwrap_or(path))
}

pub async fn json<T: DeserializeOwned>(body: Body) -> Result<T> {
    Json::from_request(Request::new(body), &()).await.map(|it| it.0)
}

/// What follows `PORT-ID.` in a sandbox's host names. Without one, the SDKs would use E2B's own.
pub struct Domain(pub String);

impl FromRequestParts<Shared> for Domain {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, manager: &Shared) -> Result<Self> {
        let host = relay::host(&parts.uri, &parts.headers);
        let dialled = host.and_then(|it| it.strip_prefix("api."));
        let own = parts.extensions.get::<Origin>().map_or("localhost", |it| &it.domain);
        Ok(Self(dialled.filter(|_| manager.settings.domain.is_none()).unwrap_or(own).into()))
    }
}
