//! Reads `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` as curl does.

use std::ffi::OsString;

use bulkhead_plan::host::{Host, HostPattern, HostRule};
use bulkhead_vault::Value;
use data_encoding::BASE64;
use percent_encoding::percent_decode_str;

use crate::Error;
use crate::decide::{Grant, Source};

#[derive(Clone, Debug)]
pub struct Proxy {
    /// There is none if its variable could not be read.
    pub place: Option<(Host, u16)>,
    pub tls: bool,
    /// The user and password, in Basic's base64.
    pub credentials: Option<Value>,
}

#[derive(Debug, Default)]
pub struct Proxies {
    for_port_80: Option<Proxy>,
    for_the_rest: Option<Proxy>,
    exceptions: Vec<HostRule>,
}

impl Proxies {
    pub fn read(variable: &dyn Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let first = |names: &[&'static str]| {
            let set = |name| variable(name).filter(|text| !text.is_empty()).map(|it| (name, it));
            let (name, text) = names.iter().copied().find_map(set)?;
            Some((name, text.to_string_lossy().into_owned()))
        };
        let exceptions = first(&["no_proxy", "NO_PROXY"]).unwrap_or_default().1;
        let exceptions = || exceptions.split([',', ' ']).map(str::trim);
        if exceptions().any(|entry| entry == "*") {
            return Ok(Self::default());
        }
        let proxy = |[lower, upper]: [_; 2]| {
            let read = |(variable, url): (_, String)| {
                parse(&url).map_err(|problem| Error::Proxy { variable, problem })
            };
            first(&[lower, upper, "all_proxy", "ALL_PROXY"]).map(read).transpose()
        };
        Ok(Self {
            for_port_80: proxy(["http_proxy", "HTTP_PROXY"])?,
            for_the_rest: proxy(["https_proxy", "HTTPS_PROXY"])?,
            exceptions: exceptions().flat_map(exception).collect(),
        })
    }

    pub fn unusable() -> Self {
        let proxy = Some(Proxy { place: None, tls: false, credentials: None });
        Self { for_port_80: proxy.clone(), for_the_rest: proxy, exceptions: Vec::new() }
    }

    pub fn use_tls(&self) -> bool {
        [&self.for_port_80, &self.for_the_rest].into_iter().flatten().any(|proxy| proxy.tls)
    }

    /// The proxy for a connection. A pin or a host port leads to a place that only we can reach.
    pub fn route(&self, grant: &Grant) -> Option<&Proxy> {
        let is_local = grant.pin().is_some() || matches!(grant.source(), Source::Loopback(_));
        self.for_host(grant.host(), grant.port()).filter(|_| !is_local)
    }

    pub fn for_host(&self, host: &Host, port: u16) -> Option<&Proxy> {
        let proxy = if port == 80 { &self.for_port_80 } else { &self.for_the_rest };
        proxy.as_ref().filter(|_| !self.exceptions.iter().any(|rule| rule.denies(host, port)))
    }
}

/// A name stands for the names under it too. Like other programs, we pass over what is not a host.
fn exception(entry: &str) -> Vec<HostRule> {
    let Ok(rule) = entry.trim_start_matches(['*', '.']).parse::<HostRule>() else {
        return Vec::new();
    };
    let mut under = rule.clone();
    if let HostPattern::Name(name) = &rule.pattern {
        under.pattern = HostPattern::Under(name.clone());
    }
    vec![rule, under]
}

/// No error quotes the URL, which may hold a password.
fn parse(url: &str) -> Result<Proxy, &'static str> {
    let malformed = "is not a URL such as http://user:password@proxy.example.com:3128";
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let tls = match &*scheme.to_ascii_lowercase() {
        "http" => false,
        "https" => true,
        _ => return Err("names a proxy that is neither http:// nor https://"),
    };
    let (login, place) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
    let place = place.trim_end_matches('/');
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port.parse().map_err(|_| malformed)?),
        _ => (place, if tls { 443 } else { 80 }),
    };
    let credentials = login.map(|login| {
        let mut plain: Vec<u8> = percent_decode_str(login).collect();
        plain.extend((!login.contains(':')).then_some(b':'));
        Value::new(BASE64.encode(&plain).as_bytes()).map_err(|_| malformed)
    });
    let place = Some((host.parse().map_err(|_| malformed)?, port));
    Ok(Proxy { place, tls, credentials: credentials.transpose()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Proxies, Error> {
        Proxies::read(&|name| {
            let mut all = variables.split(';').filter_map(|pair| pair.split_once('='));
            all.find(|(own, _)| *own == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn the_variables_choose_a_proxy_by_port_and_host() {
        let both = "HTTPS_PROXY=s.test:1;http_proxy=http://p.test:2/";
        let but = |list: &str| format!("{both};NO_PROXY={list}");
        for (variables, host, port, expected) in [
            (both.into(), "a.test", 443, Some(1)),
            (both.into(), "a.test", 22, Some(1)),
            (both.into(), "a.test", 80, Some(2)),
            ("HTTPS_PROXY=s.test:1".into(), "a.test", 80, None),
            ("ALL_PROXY=https://[::1]".into(), "a.test", 80, Some(443)),
            (but("b.test, .a.test"), "a.test", 443, None),
            (but("a.test"), "x.a.test", 443, None),
            (but("a.test"), "xa.test", 443, Some(1)),
            (but("a.test:80"), "a.test", 443, Some(1)),
            (but("<local>,10.0.0.0/8"), "10.1.2.3", 443, None),
            (but("*"), "a.test", 443, None),
        ] {
            let proxies = read(&variables).unwrap();
            let proxy = proxies.for_host(&host.parse().unwrap(), port);
            assert_eq!(proxy.map(|it| it.place.as_ref().unwrap().1), expected, "{variables}");
        }
    }

    #[test]
    fn a_password_is_decoded_and_never_quoted() {
        let credentials = parse("http://me:p%40s@s@p.test:1").unwrap().credentials.unwrap();
        assert_eq!(credentials.expose(), BASE64.encode(b"me:p@s@s"));
        for url in ["socks5://me:made-up@p.test:1", "http://me:made-up", "me:made-up@p.test/x"] {
            let message = read(&format!("https_proxy={url}")).unwrap_err().to_string();
            assert!(message.contains("--proxy none") && !message.contains("made-up"), "{message}");
        }
    }
}
