//! A sandbox's logins: the gateway keeps a site's cookies in the browser's place.

mod reach;

use std::collections::BTreeSet;
use std::sync::Arc;

use bulkhead_plan::Network;
use bulkhead_plan::event::Reason;
use bulkhead_plan::host::{HostName, HostPattern};
use bulkhead_sys::deferred::gate;
use bulkhead_vault::{Cookie, Jar, SameSite, Vault};
use cookie_store::{CookieDomain, CookieExpiration};
use hyper::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use tokio::task::spawn_blocking;
use url::Url;
use zeroize::Zeroizing;

use self::reach::Reach;
use crate::Error;
use crate::secrets::forbid_dumps;
use crate::secrets::scrub::Echo;

pub fn open(network: &Network, vault: Option<&Vault>) -> Result<Vec<Arc<Jar>>, Error> {
    let open = |login| {
        forbid_dumps()?;
        Ok(Arc::new(Jar::open(login, vault)?))
    };
    network.logins.iter().map(open).collect()
}

/// One request to a login's host, inside TLS whose server was verified.
pub struct Visit {
    jar: Arc<Jar>,
    host: HostName,
    path: String,
    reach: Reach,
    /// Readable cookies that the client lacks.
    owed: Vec<Cookie>,
    /// Whether the request carries any of the login's cookies.
    pub is_logged_in: bool,
}

impl Visit {
    /// Adds the cookies to a request. They take the place of the client's own of the same names.
    pub fn begin(jar: &Arc<Jar>, host: &HostName, head: &mut Parts) -> Result<Self, Reason> {
        let (all, login) = (jar.cookies()?, jar.login());
        let (reach, path) = (Reach::of(head, login), head.uri.path().to_owned());
        let mut ours: Vec<_> = all.iter().filter(|it| it.matches(host.as_str(), &path)).collect();
        ours.retain(|cookie| reach.carries(cookie.same_site));
        ours.sort_by_key(|cookie| std::cmp::Reverse(cookie.path.len()));

        let lines = head.headers.get_all(COOKIE).into_iter().map(HeaderValue::as_bytes);
        let own = lines.flat_map(|line| line.split(|byte| *byte == b';')).map(<[u8]>::trim_ascii);
        let own: Vec<_> = own.filter(|pair| !pair.is_empty()).collect();
        let pair = |cookie: &Cookie| Zeroizing::new(format!("{}={}", cookie.name, cookie.expose()));
        let is_owed = |cookie: &&&Cookie| {
            login.readable.contains(&cookie.name) && !own.contains(&pair(cookie).as_bytes())
        };
        let owed = ours.iter().filter(is_owed).map(|cookie| (*cookie).clone()).collect();
        if !ours.is_empty() {
            let is_ours = |pair: &[u8]| {
                let name = pair.split(|byte| *byte == b'=').next().unwrap_or_default();
                ours.iter().any(|cookie| cookie.name.as_bytes() == name.trim_ascii())
            };
            let pairs: Vec<_> = ours.iter().map(|cookie| pair(cookie)).collect();
            // Ours come first, so that no open quote of the client's can take them into its value.
            let all = pairs.iter().map(|pair| pair.as_bytes());
            let all: Vec<_> = all.chain(own.into_iter().filter(|pair| !is_ours(pair))).collect();
            let mut line =
                HeaderValue::try_from(all.join(&b"; "[..])).map_err(|_| Reason::Unusable)?;
            line.set_sensitive(true);
            head.headers.insert(COOKIE, line);
        }
        let is_logged_in = !ours.is_empty();
        Ok(Self { jar: jar.clone(), host: host.clone(), path, reach, owed, is_logged_in })
    }

    /// Takes the cookies out of a response and keeps them. Only readable ones stay in it. They are
    /// in the vault before the client hears of them, unless this fails.
    pub async fn end(self, headers: &mut HeaderMap) -> Result<(), String> {
        let lines: Vec<_> = headers.get_all(SET_COOKIE).into_iter().cloned().collect();
        headers.remove(SET_COOKIE);
        for line in self.owed.iter().filter_map(set_cookie) {
            headers.append(SET_COOKIE, line);
        }
        let mut changes = Vec::new();
        for line in lines {
            let text = str::from_utf8(line.as_bytes()).unwrap_or_default();
            let cookie = gate(|| parse(text, &self.host, &self.path));
            let Some(cookie) = cookie.filter(|it| self.reach.may_set(it.same_site)) else {
                continue;
            };
            if self.jar.login().readable.contains(&cookie.name) {
                headers.append(SET_COOKIE, line);
            }
            changes.push(cookie);
        }
        if changes.is_empty() || !self.jar.set(changes) {
            return Ok(());
        }
        let saved = spawn_blocking(move || self.jar.save().map_err(|error| error.to_string()));
        saved.await.map_err(|error| error.to_string())?
    }
}

/// The cookie in a `Set-Cookie` line, if a browser would take it.
fn parse(line: &str, host: &HostName, path: &str) -> Option<Cookie> {
    let mut url = Url::parse(&format!("https://{host}")).ok()?;
    url.set_path(path);
    let parsed = cookie_store::Cookie::parse(line, &url).ok()?;
    let mut cookie = Cookie::new(parsed.name(), parsed.value(), &parsed.domain.as_cow()?);
    cookie.subdomains = matches!(parsed.domain, CookieDomain::Suffix(_));
    cookie.path = String::from(&parsed.path);
    cookie.http_only = parsed.http_only() == Some(true);
    if let CookieExpiration::AtUtc(end) = parsed.expires {
        cookie.expires = Some(end.unix_timestamp());
    }
    cookie.same_site = match parsed.same_site() {
        Some(rule) if rule.is_strict() => SameSite::Strict,
        Some(rule) if rule.is_none() => SameSite::None,
        _ => SameSite::Lax,
    };
    // The prefix promises that no other host of the site has set it.
    let is_forged = cookie.name.to_ascii_lowercase().starts_with("__host-")
        && (cookie.subdomains || cookie.path != "/");
    let is_for_strangers = cookie.subdomains && !cookie.domain.contains('.');
    (cookie.check().is_ok() && !is_forged && !is_for_strangers).then_some(cookie)
}

/// Gives the client a readable cookie for its session.
fn set_cookie(cookie: &Cookie) -> Option<HeaderValue> {
    let Cookie { name, path, domain, same_site, .. } = cookie;
    let value = cookie.expose();
    let domain = if cookie.subdomains { format!("; Domain={domain}") } else { String::new() };
    let hidden = if cookie.http_only { "; HttpOnly" } else { "" };
    let line =
        format!("{name}={value}; Path={path}; Secure; SameSite={same_site:?}{domain}{hidden}");
    line.try_into().ok()
}

/// The forms in which the login's hosts may send back what they were sent.
pub fn echoes(jar: &Jar) -> Vec<Echo> {
    let (login, mut known) = (jar.login(), jar.known());
    known.retain(|cookie| {
        let gets_it = |pattern: &HostPattern| match pattern {
            HostPattern::Name(name) => cookie.is_for(name.as_str()),
            HostPattern::Under(parent) => cookie.is_within(parent.as_str()),
            _ => false,
        };
        !login.readable.contains(&cookie.name) && login.hosts.iter().any(|it| gets_it(&it.pattern))
    });
    let mut texts = BTreeSet::new();
    for value in known.iter().map(|cookie| cookie.expose().trim_matches('"')) {
        // A server decodes a value before it uses it.
        let decoded = percent_decode_str(value).decode_utf8().ok();
        texts.extend([value.into()].into_iter().chain(decoded).filter(|it| is_a_token(it)));
    }
    texts.iter().flat_map(|text| Echo::all_of(text, &"x".repeat(text.len()))).collect()
}

/// Sites keep words such as `en` and `undefined` in cookies, and pages would break without them.
fn is_a_token(text: &str) -> bool {
    let has = |kind: fn(&u8) -> bool| text.as_bytes().iter().any(kind);
    text.len() >= 12 || (text.len() >= 8 && has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(line: &str) -> Option<Cookie> {
        parse(line, &"www.a.test".parse().unwrap(), "/app/page")
    }

    #[test]
    fn a_host_sets_cookies_only_for_itself_and_its_parents() {
        let own = set("id=\"made up\"; SameSite=strict; HttpOnly").unwrap();
        assert_eq!((&*own.domain, own.subdomains, &*own.path), ("www.a.test", false, "/app"));
        assert_eq!((own.expose(), own.same_site), ("\"made up\"", SameSite::Strict));
        let wide = set("id=1; Domain=.A.test; Path=/; Max-Age=60").unwrap();
        assert!(wide.matches("api.a.test", "/") && wide.expires.is_some());
        assert!(set("id=; Expires=Thu, 01-Jan-1970 00:00:01 GMT").unwrap().has_expired());
        assert!(set("id=; Max-Age=-1").unwrap().has_expired());
        assert!(set("__Host-id=1; Path=/; Secure").is_some());
        for line in [
            "id=1; Domain=b.test",
            "id=1; Domain=api.a.test",
            "id=1; Domain=test",
            "__Host-id=1; Path=/; Domain=a.test",
            "=1",
            &format!("id={}", "x".repeat(4096)),
        ] {
            assert_eq!(set(line), None, "{line}");
        }
    }
}
