//! Reads cookies from the files that browsers and their tools export. No message quotes the file.

use bulkhead_plan::host::{Host, HostName};
use serde_json::Value;
use zeroize::Zeroizing;

use super::{Cookie, FULL, SameSite};
use crate::{Error, value};

const HTTP_ONLY: &str = "#HttpOnly_";

/// The cookies in a file, and what was left out.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Import {
    /// The cookies, each once.
    pub cookies: Vec<Cookie>,
    /// How many had expired.
    pub expired: usize,
    /// How many were for other sites, or for an address.
    pub foreign: usize,
    /// Whether the file also has local storage, which no gateway can stand in for.
    pub has_storage: bool,
}

/// A cookie whose domain is still as it was written, and its place in the file.
type Found = (String, Cookie);

impl Import {
    /// The size of the largest file.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Reads a Netscape `cookies.txt`, JSON or a `Cookie` header. With `sites`, it takes only what
    /// they and the names under them get. A header names no site, so it needs one.
    pub fn read(bytes: &[u8], sites: &[HostName]) -> Result<Self, Error> {
        Self::parse(bytes, sites).map_err(Error::Cookies)
    }

    fn parse(bytes: &[u8], sites: &[HostName]) -> Result<Self, String> {
        if bytes.len() > Self::MAX_BYTES {
            return Err("it is larger than 16 MiB".into());
        }
        let text =
            value::decode(bytes).ok_or("it is not UTF-8 text; export the cookies as text")?;
        let text = Zeroizing::new(text);
        let text = text.trim_start_matches('\u{feff}');
        let mut import = Self::default();
        let found = match lines(text).next().map(|(_, line)| line.trim_start()) {
            None => Vec::new(),
            Some(first) if first.starts_with(['{', '[']) => import.json(text)?,
            Some(first) if is_header(first) => header(text, sites)?,
            Some(_) => lines(text).map(netscape).collect::<Result<_, _>>()?,
        };
        for (place, cookie) in found {
            import.add(cookie, sites).map_err(|problem| format!("{place} {problem}"))?;
        }
        match import {
            Self { expired: 1.., .. } if import.cookies.is_empty() => {
                Err("its cookies have expired; log in and export them again".into())
            }
            Self { foreign: 1.., .. } if import.cookies.is_empty() => {
                Err("its cookies are all for other sites; check --site".into())
            }
            _ if import.cookies.is_empty() => Err("it holds no cookie".into()),
            _ => Ok(import),
        }
    }

    fn add(&mut self, mut cookie: Cookie, sites: &[HostName]) -> Result<(), String> {
        // Some tools keep the port.
        let written = cookie.domain.trim().trim_start_matches('.');
        let bare = written.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        match written.parse().or_else(|error| bare.ok_or(error)?.0.parse()) {
            Ok(Host::Name(name)) => cookie.domain = name.to_string(),
            Err(_) if sites.is_empty() => return Err("has no host name as its domain".into()),
            _ => cookie.domain.clear(),
        }
        let is_wanted = sites.is_empty() || sites.iter().any(|it| cookie.is_within(it.as_str()));
        if cookie.domain.is_empty() || !is_wanted {
            self.foreign += 1;
        } else if cookie.has_expired() {
            self.expired += 1;
        } else {
            cookie.check()?;
            if !cookie.apply_to(&mut self.cookies) {
                return Err(format!("does not fit: {FULL}"));
            }
        }
        Ok(())
    }

    /// Playwright's storage state, or the bare list that Puppeteer, Selenium and browser
    /// extensions write.
    fn json(&mut self, text: &str) -> Result<Vec<Found>, String> {
        let whole: Value = serde_json::from_str(text).map_err(|error| {
            format!("it is not sound JSON at line {}, column {}", error.line(), error.column())
        })?;
        let mut origins = whole["origins"].as_array().into_iter().flatten();
        self.has_storage = origins.any(|origin| origin["localStorage"].get(0).is_some());
        let list = whole.get("cookies").unwrap_or(&whole).as_array();
        let list = list.ok_or("it is JSON, but has no list of cookies")?;
        let read = |(index, item)| {
            let place = format!("cookie {}", index + 1);
            let cookie = from_json(item).map_err(|problem| format!("{place} {problem}"))?;
            Ok((place, cookie))
        };
        list.iter().enumerate().map(read).collect()
    }
}

fn from_json(item: &Value) -> Result<Cookie, String> {
    let text = |key: &str| item[key].as_str().ok_or_else(|| format!("has no text as its `{key}`"));
    let switch = |key: &str| match &item[key] {
        Value::Null => Ok(None),
        other => other.as_bool().map(Some).ok_or(format!("has no true or false as its `{key}`")),
    };
    let mut cookie = Cookie::new(text("name")?.trim(), text("value")?.trim(), text("domain")?);
    cookie.subdomains = switch("hostOnly")?.map_or(cookie.domain.starts_with('.'), |only| !only);
    cookie.http_only = switch("httpOnly")?.unwrap_or_default();
    if !item["path"].is_null() {
        cookie.path = text("path")?.into();
    }
    let mut ends = ["expires", "expirationDate", "expiry"].into_iter().map(|key| &item[key]);
    if let Some(end) = ends.find(|end| !end.is_null()) {
        cookie.expires = expiry(end.as_f64().ok_or("has an expiry that is not a number")?);
    }
    let same_site = item["sameSite"].as_str().unwrap_or_default();
    cookie.same_site = match &*same_site.trim().to_ascii_lowercase() {
        "strict" => SameSite::Strict,
        "none" | "no_restriction" => SameSite::None,
        "lax" | "unspecified" | "" => SameSite::Lax,
        _ => return Err("has a `sameSite` other than Strict, Lax and None".into()),
    };
    Ok(cookie)
}

/// Exporters write 0 or -1 for a session's cookie, and Firefox counts milliseconds.
fn expiry(time: f64) -> Option<i64> {
    (time > 0.0).then(|| if time > 1e12 { time / 1000.0 } else { time } as i64)
}

/// The lines that are neither blank nor comments, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let all = text
        .lines()
        .enumerate()
        .flat_map(|(at, line)| line.split('\r').map(move |it| (at + 1, it)));
    all.filter(|(_, line)| {
        let line = line.trim_start();
        !line.is_empty() && (!line.starts_with('#') || line.starts_with(HTTP_ONLY))
    })
}

fn is_header(line: &str) -> bool {
    let word = line.split_whitespace().next().unwrap_or_default();
    word.contains('=') || without_label(line).len() < line.len()
}

fn without_label(line: &str) -> &str {
    match line.split_at_checked("cookie:".len()) {
        Some((label, rest)) if label.eq_ignore_ascii_case("cookie:") => rest,
        _ => line,
    }
}

fn header(text: &str, sites: &[HostName]) -> Result<Vec<Found>, String> {
    if sites.is_empty() {
        return Err("a Cookie header names no site; add --site HOST".into());
    }
    let mut found = Vec::new();
    for (number, line) in lines(text) {
        let line = without_label(line.trim()).trim();
        // `document.cookie` is printed in quotes.
        let quoted = ['"', '\''].into_iter().find_map(|it| line.strip_prefix(it)?.strip_suffix(it));
        let pairs = quoted.unwrap_or(line).split(';').filter(|pair| !pair.trim().is_empty());
        for (index, pair) in pairs.enumerate() {
            let place = format!("line {number}, cookie {}", index + 1);
            let pair = pair.split_once('=').filter(|(name, _)| !name.contains(':'));
            let (name, value) = pair.ok_or_else(|| format!("{place} is not NAME=VALUE"))?;
            for site in sites {
                found.push((place.clone(), Cookie::new(name.trim(), value.trim(), site.as_str())));
            }
        }
    }
    Ok(found)
}

fn netscape((number, line): (usize, &str)) -> Result<Found, String> {
    let place = format!("line {number}");
    let marked = line.trim_start().strip_prefix(HTTP_ONLY);
    let line = marked.unwrap_or(line.trim_start());
    let mut fields: Vec<_> = line.split('\t').map(str::trim).collect();
    if fields.len() == 1 {
        // A paste through a terminal or an editor has spaces for tabs.
        fields = line.split_whitespace().collect();
    }
    while fields.len() > 7 && fields.pop_if(|last| last.is_empty()).is_some() {}
    // An editor takes the tab before an empty value for stray space.
    fields.extend((fields.len() == 6).then_some(""));
    let switch = |field: &str| field.to_ascii_lowercase().parse::<bool>().ok();
    let read = || {
        let [domain, subdomains, path, secure, end, name, value] = fields[..] else { return None };
        let mut cookie = Cookie::new(name, value, domain);
        (cookie.subdomains, _) = (switch(subdomains)?, switch(secure)?);
        cookie.expires = if end.is_empty() {
            None
        } else {
            expiry(end.parse().ok().filter(|end: &f64| end.is_finite())?)
        };
        (cookie.path, cookie.http_only) = (path.into(), marked.is_some());
        Some(cookie)
    };
    let cookie = read().ok_or_else(|| {
        format!(
            "{place} is not a cookie; give a cookies.txt (domain, TRUE or FALSE, path, TRUE or \
             FALSE, expiry, name and value, with tabs between), JSON, or a Cookie header"
        )
    })?;
    Ok((place, cookie))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NETSCAPE: &str = "# Netscape HTTP Cookie File\n\n\
        #HttpOnly_.a.test\tTRUE\t/\tTRUE\t4102444800\tid\tmade-up\n\
        www.a.test\tFALSE\t/app\tFALSE\t0\tempty\t\n\
        a.test\tFALSE\t/\tFALSE\t1\told\tx\n\
        b.test\tFALSE\t/\tFALSE\t0\tother\tx\n";

    fn read(text: impl AsRef<[u8]>) -> Result<Import, String> {
        Import::parse(text.as_ref(), &["a.test".parse().unwrap()])
    }

    #[test]
    fn every_format_gives_the_same_cookies() {
        let clean = read(NETSCAPE).unwrap();
        let [id, empty] = &clean.cookies[..] else { panic!("{clean:?}") };
        assert!(id.subdomains && id.http_only && id.expires == Some(4102444800));
        assert_eq!((id.expose(), empty.expose(), &*empty.path), ("made-up", "", "/app"));
        assert_eq!((clean.expired, clean.foreign), (1, 1));

        let playwright = r#"{"origins": [{"localStorage": [{}]}], "cookies": [
            {"name": "id", "value": "made-up", "domain": ".a.test", "path": "/",
             "expires": 4102444800.5, "httpOnly": true, "secure": true, "sameSite": "Lax"},
            {"name": "empty", "value": "", "domain": "www.a.test", "path": "/app", "expires": -1}]}"#;
        assert!(read(playwright).unwrap().has_storage);
        let extension = r#"[{"name": "id", "value": "made-up", "domain": "a.test", "hostOnly": false,
             "expirationDate": 4102444800000, "httpOnly": true, "sameSite": null},
            {"name": "empty", "value": "", "domain": "www.a.test:8443", "path": "/app"}]"#;
        let utf16 = "\u{feff}".encode_utf16().chain(NETSCAPE.encode_utf16());
        for bytes in [
            playwright.into(),
            extension.into(),
            format!("\u{feff}{}", NETSCAPE.replace('\n', "\r\n")).into_bytes(),
            NETSCAPE.replace('\n', "\r").into(),
            NETSCAPE.replace("\t\n", "\n").replace('\t', "   ").into(),
            NETSCAPE.replace("TRUE", "true").replace("a.test", "A.Test").into(),
            utf16.flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(read(&bytes).unwrap().cookies, clean.cookies, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_header_is_for_the_named_site_alone() {
        let expected = [Cookie::new("id", "made=up", "a.test"), Cookie::new("b", "2", "a.test")];
        for text in ["id=made=up; b=2", "Cookie: id=made=up;b=2;\r\n", "'id=made=up; b=2'"] {
            assert_eq!(read(text).unwrap().cookies, expected, "{text}");
        }
        assert!(Import::parse(b"id=1", &[]).unwrap_err().contains("--site"));
    }

    #[test]
    fn a_refusal_names_the_place_and_quotes_nothing() {
        let many: String = (0..301).map(|number| format!("c{number}=zq;")).collect();
        let large: String =
            (0..20).map(|number| format!("c{number}={};", "zq".repeat(2000))).collect();
        for (text, problem) in [
            ("a.test\tzq\t/\tTRUE\t0\tid\tzq", "line 1 is not a cookie"),
            ("\nSet-Cookie: id=zq", "line 2 is not a cookie"),
            ("id=1; zq", "line 1, cookie 2 is not NAME=VALUE"),
            (r#"[{"name": "id", "value": "zq\r\nx: y", "domain": "a.test"}]"#, "cookie 1 holds"),
            (r#"[{"name": "id", "value": "zq"}]"#, "`domain`"),
            (r#"{"cookies": [zq"#, "line 1, column 14"),
            (&format!("id={}", "zq".repeat(2048)), "4 KiB"),
            (&many, "cookie 301 does not fit"),
            (&large, "cookie 17 does not fit"),
            ("a.test\tTRUE\t/\tTRUE\tNaN\tid\tzq", "line 1 is not a cookie"),
            ("# zq\n", "no cookie"),
            ("a.test\tTRUE\t/\tTRUE\t5\tid\tzq", "expired"),
        ] {
            let message = read(text).unwrap_err();
            assert!(message.contains(problem) && !message.contains("zq"), "{message}");
        }
    }
}
