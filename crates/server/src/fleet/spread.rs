//! Lists that cover the fleet. Every pod gets the client's call, checks its token, and answers
//! with its own part. A server that is in no fleet has only that part.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Uri, header};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use bulkhead_fleet::Member;
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use utoipa::ToSchema;

use super::peer::HOPS;
use super::route::{PART, Passed};
use crate::error::Result;
use crate::http::{Json, Shared, relay};
use crate::manager::Sandbox;

/// The pods whose part is missing. As part of a response, it is the header `Bulkhead-Unanswered`.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub struct Unanswered(pub Vec<String>);

impl Unanswered {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl IntoResponseParts for Unanswered {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        if let (false, Ok(pods)) = (self.is_empty(), HeaderValue::try_from(self.0.join(", "))) {
            parts.headers_mut().insert("bulkhead-unanswered", pods);
        }
        Ok(parts)
    }
}

/// A sandbox as a list shows it, with its place in the order.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub number: i64,
    pub shown: Box<RawValue>,
}

impl Row {
    pub fn of(sandbox: &Sandbox, shown: &impl Serialize) -> Result<Self> {
        Ok(Self { number: sandbox.number, shown: to_raw_value(shown)? })
    }
}

/// Cuts sorted `rows` to a page, and returns the number that the next page starts after. Two pods
/// may have given out the same number, and those rows stay together.
pub fn page_of<T>(rows: &mut Vec<T>, limit: usize, number: fn(&T) -> i64) -> Option<i64> {
    let last = number(rows.get(limit.checked_sub(1)?)?);
    let end = limit + rows[limit..].iter().take_while(|it| number(it) == last).count();
    let more = rows.len() > limit;
    rows.truncate(end);
    more.then_some(last)
}

/// A call for a list.
#[derive(Clone, Debug)]
pub struct Spread {
    manager: Shared,
    uri: Uri,
    /// Its token and its host.
    headers: HeaderMap,
    /// Whether it is another pod's, which wants only this one's part.
    pub is_part: bool,
}

impl FromRequestParts<Shared> for Spread {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, manager: &Shared) -> Result<Self, Infallible> {
        let mut headers = HeaderMap::new();
        if manager.fleet.is_some() {
            for name in [header::AUTHORIZATION, header::HeaderName::from_static("x-api-key")] {
                headers.extend(parts.headers.get(&name).map(|it| (name, it.clone())));
            }
            let host = relay::host(&parts.uri, &parts.headers).and_then(|it| it.parse().ok());
            headers.extend(host.map(|it| (header::HOST, it)));
            headers.extend([HOPS, PART].map(|name| (name, 1.into())));
        }
        let is_part = parts.extensions.get::<Passed>().is_some_and(|it| it.is_part);
        Ok(Self { manager: manager.clone(), uri: parts.uri.clone(), headers, is_part })
    }
}

impl Spread {
    /// The same call, for another path and query.
    pub fn at(&self, uri: Uri) -> Self {
        Self { uri, ..self.clone() }
    }

    /// Adds the other pods' parts to `rows`.
    pub async fn extend<T: DeserializeOwned>(&self, rows: &mut Vec<T>) -> Unanswered {
        let Some(fleet) = self.manager.fleet.as_ref() else { return Unanswered::default() };
        let ask = async |pod: Member| {
            let mut request = Request::new(Body::empty());
            (*request.uri_mut(), *request.headers_mut()) = (self.uri.clone(), self.headers.clone());
            let part =
                if pod.alive { fleet.json::<Vec<T>>(&pod, request).await.ok() } else { None };
            part.ok_or(pod.name)
        };
        let others = fleet.members.all().into_iter().filter(|it| it.name != fleet.pod);
        let mut missing = Vec::new();
        for part in join_all(others.map(ask)).await {
            part.map_or_else(|pod| missing.push(pod), |part| rows.extend(part));
        }
        Unanswered(missing)
    }

    /// Answers with what `show` makes of the whole, of which `own` is this pod's part.
    pub async fn answer<T: Serialize + DeserializeOwned, R: IntoResponse>(
        &self,
        mut own: Vec<T>,
        show: impl FnOnce(Vec<T>, Unanswered) -> R,
    ) -> Response {
        if self.is_part {
            return Json(own).into_response();
        }
        let missing = self.extend(&mut own).await;
        (missing.clone(), show(own, missing)).into_response()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_page_does_not_end_between_equal_numbers() {
        let page = |mut rows: Vec<i64>, limit| (super::page_of(&mut rows, limit, |it| *it), rows);
        assert_eq!(page(vec![9, 8, 7], 2), (Some(8), vec![9, 8]));
        assert_eq!(page(vec![9, 8, 8, 7], 2), (Some(8), vec![9, 8, 8]));
        assert_eq!(page(vec![9, 8], 2), (None, vec![9, 8]));
        assert_eq!(page(vec![9], 2), (None, vec![9]));
    }
}
