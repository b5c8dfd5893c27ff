//! Answers a registry's demand for a login: with a password, or with a token from its token server.

use std::collections::BTreeMap;

use bulkhead_gateway::Download;
use data_encoding::BASE64;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, Response};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::credentials::{self, Credentials};
use super::session::{Failure, Session};
use crate::Reference;
use crate::error::{Error, excerpt, refused};

#[derive(Default)]
pub(super) struct Login {
    /// The value of `Authorization`, once the registry has asked for one.
    pub header: Option<String>,
    /// They are looked for only then, and once.
    credentials: Option<Credentials>,
}

impl Login {
    /// A header in place of `used`, which got the answer `demand`. Tokens expire within a pull.
    pub fn renew(
        &mut self,
        session: &Session<'_>,
        demand: &Response<Download>,
        used: Option<&str>,
    ) -> Result<String, Failure> {
        if let Some(newer) = self.header.as_ref().filter(|own| Some(&***own) != used) {
            return Ok(newer.clone());
        }
        if self.credentials.is_none() {
            self.credentials =
                Some(credentials::find(&session.name.registry, session.remote.variable)?);
        }
        let challenges = demand.headers().get_all(WWW_AUTHENTICATE).iter();
        let header = match challenges.filter_map(|it| bearer(it.to_str().ok()?)).next() {
            Some(challenge) => format!("Bearer {}", self.token(session, &challenge)?),
            None => self.basic().ok_or_else(|| self.denial(session.name))?,
        };
        Ok(self.header.insert(header).clone())
    }

    fn basic(&self) -> Option<String> {
        let Some(Credentials::Password(pair)) = &self.credentials else { return None };
        Some(format!("Basic {}", BASE64.encode(pair)))
    }

    fn token(
        &self,
        session: &Session<'_>,
        challenge: &BTreeMap<String, String>,
    ) -> Result<String, Failure> {
        let realm = challenge.get("realm").map_or("", String::as_str);
        let mut url = Url::parse(realm)
            .map_err(|_| refused!("the registry's token server `{}` is no URL", excerpt(realm)))?;
        // Not the scope that the registry suggests: we never need more than this.
        let scope = format!("repository:{}:pull", session.name.repository);
        let mut fields = vec![("scope", &*scope)];
        fields.extend(challenge.get("service").map(|service| ("service", &**service)));
        let (request, body) = if let Some(Credentials::Identity(token)) = &self.credentials {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "bulkhead")]);
            fields.push(("refresh_token", token));
            let body =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            (
                Request::post(url.as_str())
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded"),
                body,
            )
        } else {
            url.query_pairs_mut().extend_pairs(fields);
            let with_login =
                |request: http::request::Builder, it| request.header(AUTHORIZATION, it);
            (self.basic().into_iter().fold(Request::get(url.as_str()), with_login), String::new())
        };
        let response = session.send(&url, request, body)?;
        match response.status().as_u16() {
            200 => {}
            400 | 401 | 403 => return Err(self.denial(session.name).into()),
            _ => return Err(session.rejection("its token server", response)),
        }
        let answer: Value = serde_json::from_slice(&session.body(response)?).unwrap_or_default();
        let mut tokens =
            ["token", "access_token"].into_iter().filter_map(|key| answer[key].as_str());
        let token = tokens.find(|token| !token.is_empty());
        Ok(token.ok_or_else(|| refused!("its token server gave no token"))?.into())
    }

    /// Registries give one answer for a private repository and a missing one.
    pub fn denial(&self, name: &Reference) -> Error {
        let state = match self.credentials {
            Some(Credentials::Password(_) | Credentials::Identity(_)) => {
                "your stored login is not enough"
            }
            _ => "it needs a login",
        };
        refused!(
            "access is denied: it does not exist, or {state}; run `docker login {}`",
            name.registry
        )
    }
}

/// The parameters of a `Bearer` challenge. A quoted value may hold commas.
fn bearer(challenge: &str) -> Option<BTreeMap<String, String>> {
    let (scheme, mut rest) = challenge.trim().split_once(' ')?;
    let mut parameters = BTreeMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(name.trim_matches([' ', ',']).to_ascii_lowercase(), value.trim().into());
    }
    scheme.eq_ignore_ascii_case("bearer").then_some(parameters)
}

#[cfg(test)]
mod tests {
    use super::bearer;

    #[test]
    fn a_challenge_is_read_however_it_is_spaced_and_quoted() {
        let found = bearer(r#"bearer scope="r:a:pull,push", Realm="https://a/t?x=1",service=b"#);
        let found = found.unwrap();
        assert_eq!((&*found["realm"], &*found["service"]), ("https://a/t?x=1", "b"));
        assert_eq!(bearer(r#"Basic realm="a""#), None);
        assert_eq!(bearer(r#"Bearer realm="a"#), None);
    }
}
