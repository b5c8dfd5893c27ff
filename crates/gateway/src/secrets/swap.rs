//! Finds the handles in a request's head, and puts values where credentials go.

use std::fmt;
use std::sync::Arc;

use bulkhead_plan::secret::Secret;
use bulkhead_vault::{Lease, Value};
use data_encoding::BASE64;
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::request::Parts;

use super::scrub::Echo;
use super::{Bound, Secrets};

/// Headers that are for credentials and nothing else. `docs/secrets.md` lists the same.
pub const HEADERS: &[&str] = &[
    "authorization",
    "api-key",
    "apikey",
    "x-api-key",
    "x-api-token",
    "x-auth-token",
    "x-amz-security-token",
    "x-goog-api-key",
    "x-subscription-token",
    "x-vault-token",
    "xi-api-key",
    "ocp-apim-subscription-key",
    "private-token",
];
/// Where a presigned AWS URL has the key's id and the session's token.
const PARAMETERS: &[&str] = &["X-Amz-Credential", "X-Amz-Security-Token"];
/// Of a parameter's name, in an event.
const NAME_CHARACTERS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Header(HeaderName),
    /// Inside the base64 of `Authorization: Basic`.
    Basic,
    Query(String),
    Path,
    /// The key of an AWS signature.
    Signature,
}

impl Place {
    /// Whether `secret`'s value may be put here.
    pub fn carries(&self, secret: &Secret) -> bool {
        let among = |name: &str, usual: &[&str], declared: &[String]| {
            usual.contains(&name) || declared.iter().any(|own| own == name)
        };
        match self {
            Self::Header(name) => among(name.as_str(), HEADERS, &secret.headers),
            Self::Query(name) => among(name, PARAMETERS, &secret.query),
            Self::Basic | Self::Signature => true,
            Self::Path => false,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(out, "header {:.NAME_CHARACTERS$}", name.as_str()),
            Self::Basic => out.write_str("basic authentication"),
            Self::Query(name) => write!(out, "query parameter {name:.NAME_CHARACTERS$}"),
            Self::Path => out.write_str("path"),
            Self::Signature => out.write_str("aws signature"),
        }
    }
}

/// Each secret whose handle is in the head, once for each place. Further ones stay handles.
pub fn find(head: &Parts, secrets: &Secrets) -> Vec<(Arc<Lease>, Place)> {
    let mut found: Vec<(Arc<Lease>, Place)> = Vec::new();
    let mut search = |bytes: &[u8], place: &dyn Fn() -> Place| {
        for lease in secrets.handles_in(bytes) {
            let is_new = !found.iter().any(|(it, at)| Arc::ptr_eq(it, lease) && *at == place());
            if is_new && found.len() < crate::limits::HANDLES {
                found.push((lease.clone(), place()));
            }
        }
    };
    if let Some(login) = head.headers.get(AUTHORIZATION).and_then(basic) {
        search(&login, &|| Place::Basic);
    }
    for (name, value) in &head.headers {
        search(value.as_bytes(), &|| Place::Header(name.clone()));
    }
    search(head.uri.path().as_bytes(), &|| Place::Path);
    for item in head.uri.query().into_iter().flat_map(|query| query.split('&')) {
        let name = item.split_once('=').map_or("", |(name, _)| name);
        search(item.as_bytes(), &|| Place::Query(name.into()));
    }
    found
}

/// Swaps `handle` for `value` in one place. There is nothing if the value cannot stand there.
pub fn put(head: &mut Parts, place: &Place, handle: &str, value: &Value, to: &Bound) -> Option<()> {
    let swapped = |bytes: &[u8]| Some(str::from_utf8(bytes).ok()?.replace(handle, value.expose()));
    match place {
        Place::Header(name) => {
            let lines = head.headers.iter_mut().filter(|(own, _)| *own == name);
            for (_, line) in lines {
                *line = sensitive(swapped(line.as_bytes())?)?;
            }
        }
        Place::Basic => {
            let line = head.headers.get_mut(AUTHORIZATION)?;
            let login = basic(line)?;
            let encoded = BASE64.encode(swapped(&login)?.as_bytes());
            *line = sensitive(format!("Basic {encoded}"))?;
            // With a handle for the user too, the login holds a value by now.
            let needles = to.needles().ok()?;
            let original = needles.replace(&login, super::scrub::Length::Free).unwrap_or(login);
            to.learn(Echo::new(encoded, BASE64.encode(&original)));
        }
        Place::Query(name) => {
            let encoded = percent_encode(value.expose().as_bytes());
            edit_query(head, name, |old| old.replace(handle, &encoded))?;
        }
        Place::Signature => {}
        Place::Path => return None,
    }
    Some(())
}

/// Rewrites the value of each query parameter of that name.
pub fn edit_query(head: &mut Parts, name: &str, edit: impl Fn(&str) -> String) -> Option<()> {
    let items = head.uri.query()?.split('&').map(|item| match item.split_once('=') {
        Some((own, value)) if own == name => format!("{name}={}", edit(value)),
        _ => item.to_owned(),
    });
    let target = format!("{}?{}", head.uri.path(), items.collect::<Vec<_>>().join("&"));
    let mut parts = head.uri.clone().into_parts();
    parts.path_and_query = Some(target.try_into().ok()?);
    head.uri = Uri::from_parts(parts).ok()?;
    Some(())
}

/// A header value that HTTP/2 keeps out of its compression table.
pub fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn basic(line: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = line.as_bytes().split_at_checked(6)?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| BASE64.decode(encoded.trim_ascii()).ok())?
}

pub fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

pub fn percent_encode(bytes: &[u8]) -> String {
    let mut out = String::with_capacity(3 * bytes.len());
    for &byte in bytes {
        match is_unreserved(byte) {
            true => out.push(byte.into()),
            false => out.push_str(percent_encoding::percent_encode_byte(byte)),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_usual_header() {
        let manual = include_str!("../../../../docs/secrets.md").to_lowercase();
        for name in super::HEADERS {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
