//! One cookie, as RFC 6265 stores it.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

/// A cookie. Its fields are the stored format, and its value is never displayed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cookie {
    /// Its name.
    pub name: String,
    value: String,
    /// A normalised host name, with no dot before it.
    pub domain: String,
    /// Whether the names under `domain` get it too.
    pub subdomains: bool,
    /// Where on the site it goes.
    pub path: String,
    /// Its end, in seconds since 1970. Without one, it lasts as long as the login.
    pub expires: Option<i64>,
    /// Whether the site keeps it from scripts.
    pub http_only: bool,
    /// Which requests from other sites carry it.
    pub same_site: SameSite,
}

/// Which requests from other sites carry a cookie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SameSite {
    /// None.
    Strict,
    /// A followed link.
    #[default]
    Lax,
    /// A submitted form too.
    None,
}

impl Cookie {
    /// The name and the value together, as in browsers.
    pub const MAX_BYTES: usize = 4096;
    /// The cookies in one login.
    pub const PER_LOGIN: usize = 300;
    /// Their names and values in all. The search for echoes grows with these.
    pub const LOGIN_BYTES: usize = 64 * 1024;
    const PATH_BYTES: usize = 1024;

    /// A cookie for all paths of `domain` alone.
    pub fn new(name: &str, value: &str, domain: &str) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            domain: domain.into(),
            subdomains: false,
            path: "/".into(),
            expires: None,
            http_only: false,
            same_site: SameSite::default(),
        }
    }

    /// Says what keeps it from being stored and sent.
    pub fn check(&self) -> Result<(), &'static str> {
        let breaks_header = |text: &str| text.contains(|it: char| it == ';' || it.is_control());
        if self.name.len() + self.value.len() > Self::MAX_BYTES {
            return Err("is longer than 4 KiB");
        }
        if self.name.is_empty() || self.name.contains('=') {
            return Err("has no name, or a `=` in it");
        }
        if [&self.name, &self.value, &self.path].into_iter().any(|text| breaks_header(text)) {
            return Err("holds a `;` or a control character");
        }
        if !self.path.starts_with('/') || self.path.len() > Self::PATH_BYTES {
            return Err("has a path that does not start with `/`, or is longer than 1 KiB");
        }
        Ok(())
    }

    /// The value. Each caller is a place where it leaves this type.
    pub fn expose(&self) -> &str {
        &self.value
    }

    /// Whether its time is over. A site removes a cookie by setting such a one.
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| end <= now())
    }

    /// Whether `host` gets it on some path.
    pub fn is_for(&self, host: &str) -> bool {
        host == self.domain || (self.subdomains && is_under(host, &self.domain))
    }

    /// Whether `site`, or a name under it, gets it.
    pub fn is_within(&self, site: &str) -> bool {
        self.is_for(site) || is_under(&self.domain, site)
    }

    /// Whether a request for `path` on `host` carries it.
    pub fn matches(&self, host: &str, path: &str) -> bool {
        let whole =
            |rest: &str| rest.is_empty() || rest.starts_with('/') || self.path.ends_with('/');
        self.is_for(host) && path.strip_prefix(&self.path).is_some_and(whole) && !self.has_expired()
    }

    /// Whether one would take the other's place.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        (&self.name, &self.domain, self.subdomains, &self.path)
            == (&other.name, &other.domain, other.subdomains, &other.path)
    }

    /// Adds, replaces or removes it, and returns whether that fitted. A full login takes no more,
    /// so that a flood of cookies cannot push the session out.
    pub(super) fn apply_to(&self, cookies: &mut Vec<Self>) -> bool {
        let others = || cookies.iter().filter(|other| !other.is_same(self));
        let fits = others().count() < Self::PER_LOGIN
            && Self::bytes(others().chain([self])) <= Self::LOGIN_BYTES;
        match cookies.iter().position(|other| other.is_same(self)) {
            Some(at) if self.has_expired() => drop(cookies.remove(at)),
            None if self.has_expired() => {}
            _ if !fits => return false,
            Some(at) => cookies[at] = self.clone(),
            None => cookies.push(self.clone()),
        }
        true
    }

    pub(super) fn bytes<'a>(cookies: impl IntoIterator<Item = &'a Self>) -> usize {
        cookies.into_iter().map(|cookie| cookie.name.len() + cookie.value.len()).sum()
    }
}

pub(super) fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}

fn is_under(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
}

impl fmt::Debug for Cookie {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Cookie({:?} for {}{:?})", self.name, self.domain, self.path)
    }
}

impl Drop for Cookie {
    fn drop(&mut self) {
        self.value.zeroize();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_goes_to_its_domain_and_path_until_it_expires() {
        let mut cookie = Cookie::new("id", "made-up", "a.test");
        cookie.path = "/app".into();
        for (host, path, alone, with_subdomains) in [
            ("a.test", "/app", true, true),
            ("a.test", "/app/x", true, true),
            ("a.test", "/apple", false, false),
            ("a.test", "/", false, false),
            ("www.a.test", "/app", false, true),
            ("nota.test", "/app", false, false),
            ("a.test.b.test", "/app", false, false),
        ] {
            for (subdomains, expected) in [(false, alone), (true, with_subdomains)] {
                cookie.subdomains = subdomains;
                assert_eq!(cookie.matches(host, path), expected, "{host}{path} {subdomains}");
            }
        }
        cookie.expires = Some(1);
        assert!(!cookie.matches("a.test", "/app"));
        assert!(!format!("{cookie:?}").contains("made-up"));
    }
}
