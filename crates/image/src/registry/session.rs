//! Requests to one repository: the scheme, the login, redirects and retries.

use std::io::{self, ErrorKind, Read};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use bulkhead_gateway::{Client, Download};
use bulkhead_plan::sync::lock;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, RETRY_AFTER, USER_AGENT};
use http::request::Builder;
use http::{HeaderName, Request, Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::login::Login;
use super::{Progress, Remote};
use crate::error::{Error, Result, excerpt, refused};
use crate::{Digest, Reference, limits, oci};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// Tries in a row that bring nothing new.
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const REDIRECTS: usize = 10;

/// A response, and whether it is from the registry's own origin, which alone gets the login.
type Answer = (Response<Download>, bool);

pub(super) enum Failure {
    Lasting(Error),
    /// Another try may go better, after at least this long.
    Passing(Error, Duration),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

pub(super) struct Session<'a> {
    pub name: &'a Reference,
    pub remote: &'a Remote<'a>,
    is_local: bool,
    scheme: OnceLock<&'static str>,
    login: Mutex<Login>,
}

impl<'a> Session<'a> {
    pub fn new(name: &'a Reference, remote: &'a Remote<'a>) -> Self {
        let url = Url::parse(&format!("https://{}", name.authority()));
        let is_local = url.is_ok_and(|url| url.host_str().is_some_and(Client::is_loopback));
        Self { name, remote, is_local, scheme: OnceLock::new(), login: Mutex::default() }
    }

    pub fn report(&self, progress: Progress<'_>) {
        (self.remote.progress)(progress);
    }

    /// A manifest or a configuration, by its path in the repository.
    pub fn document(&self, path: &str) -> Result<Vec<u8>> {
        let bytes = self.persist(|| 0, || self.body(self.get(path, 0)?))?;
        oci::read("manifest or configuration", &bytes[..])
    }

    pub fn verified(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        let bytes = self.document(&format!("{kind}/{digest}"))?;
        digest.expect(&Digest::of(&bytes)).map(|()| bytes)
    }

    /// Repeats `attempt` while it fails in passing. Getting further starts the count anew.
    pub fn persist<T>(
        &self,
        reached: impl Fn() -> u64,
        attempt: impl Fn() -> Result<T, Failure>,
    ) -> Result<T> {
        let (mut furthest, mut failures) = (reached(), 0);
        loop {
            let (error, asked) = match attempt() {
                Ok(done) => return Ok(done),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(error, asked)) => (error, asked),
            };
            failures = if reached() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(reached());
            if failures == TRIES || asked > LONGEST_PAUSE {
                return Err(error);
            }
            self.report(Progress::Retrying(&error.to_string()));
            thread::sleep(asked.max(FIRST_PAUSE * (1 << (failures - 1))));
        }
    }

    /// A successful answer for `path` in the repository, from the byte `start` on if it can be.
    pub fn get(&self, path: &str, start: u64) -> Result<Response<Download>, Failure> {
        let login = || lock(&self.login);
        let used = login().header.clone();
        let (mut response, mut at_home) = self.reach(path, start, used.as_deref())?;
        // Only the registry itself may ask for a login, and not a place that it redirects to.
        if response.status() == StatusCode::UNAUTHORIZED && at_home {
            let header = login().renew(self, &response, used.as_deref())?;
            (response, at_home) = self.reach(path, start, Some(&header))?;
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if at_home => {
                Err(login().denial(self.name).into())
            }
            StatusCode::RANGE_NOT_SATISFIABLE if start > 0 => self.get(path, 0),
            _ => Err(self.rejection("the registry", response)),
        }
    }

    /// A registry on this machine may speak no TLS. Its first answer settles that.
    fn reach(&self, path: &str, start: u64, login: Option<&str>) -> Result<Answer, Failure> {
        if let Some(scheme) = self.scheme.get() {
            return self.follow(scheme, path, start, login);
        }
        let attempt = |scheme: &'static str| {
            self.follow(scheme, path, start, login).inspect(|_| _ = self.scheme.set(scheme))
        };
        match attempt("https") {
            Err(Failure::Passing(..)) if self.is_local => attempt("http"),
            answer => answer,
        }
    }

    fn follow(
        &self,
        scheme: &str,
        path: &str,
        start: u64,
        login: Option<&str>,
    ) -> Result<Answer, Failure> {
        let name = self.name;
        let first = format!("{scheme}://{}/v2/{}/{path}", name.authority(), name.repository);
        let mut url = Url::parse(&first).map_err(|cause| refused!("{first}: {cause}"))?;
        let home = url.origin();
        for _ in 0..=REDIRECTS {
            let at_home = url.origin() == home;
            let mut request = Request::get(url.as_str()).header(ACCEPT, MANIFESTS);
            if let Some(login) = login.filter(|_| at_home) {
                request = request.header(AUTHORIZATION, login);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = self.send(&url, request, String::new())?;
            match header(&response, LOCATION).filter(|_| response.status().is_redirection()) {
                Some(next) => {
                    url = url.join(next).map_err(|_| refused!("a redirect is malformed"))?
                }
                None => return Ok((response, at_home)),
            }
        }
        Err(refused!("the registry redirects more than {REDIRECTS} times").into())
    }

    pub fn send(
        &self,
        url: &Url,
        request: Builder,
        body: String,
    ) -> Result<Response<Download>, Failure> {
        let host = url.host_str().unwrap_or_default();
        let place = excerpt(format!("{host}:{}", url.port_or_known_default().unwrap_or_default()));
        if !self.is_local && Client::is_loopback(host) {
            return Err(refused!("the registry points to {place}, which is this machine").into());
        }
        let request = request.header(USER_AGENT, concat!("bulkhead/", env!("CARGO_PKG_VERSION")));
        let request =
            request.body(body).map_err(|cause| refused!("cannot ask {place}: {cause}"))?;
        self.remote.client.send(request).map_err(|cause| {
            let error = refused!("cannot reach {place}: {cause}");
            match cause.kind() {
                ErrorKind::PermissionDenied => Failure::Lasting(error),
                _ => Failure::Passing(error, Duration::ZERO),
            }
        })
    }

    /// A small body, up to one byte more than a document may have.
    pub fn body(&self, response: Response<Download>) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        let read = response.into_body().take(limits::DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|cause| self.broke(&cause))
    }

    pub fn broke(&self, cause: &io::Error) -> Failure {
        let error = refused!("the transfer from {} broke off: {cause}", self.name.authority());
        Failure::Passing(error, Duration::ZERO)
    }

    /// What an unsuccessful answer means.
    pub fn rejection(&self, server: &str, response: Response<Download>) -> Failure {
        let status = response.status();
        let pause = header(&response, RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let body = self.body(response).unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|it| format!(" ({})", excerpt(it)));
        let hint =
            if status == StatusCode::NOT_FOUND { "; check the name and the tag" } else { "" };
        let error = refused!("{server} answered {status}{}{hint}", detail.unwrap_or_default());
        match status.as_u16() {
            408 | 429 | 500.. => Failure::Passing(error, Duration::from_secs(pause.unwrap_or(0))),
            _ => Failure::Lasting(error),
        }
    }
}

fn header(response: &Response<Download>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}
