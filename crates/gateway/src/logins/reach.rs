//! Which cookies a request may carry, by the page that made it. A page can neither forge nor remove
//! the headers that say so.

use bulkhead_plan::host::Host;
use bulkhead_plan::login::Login;
use bulkhead_vault::SameSite;
use hyper::Method;
use hyper::http::request::Parts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The site's own page made it, or no page did.
    Own,
    /// Another site leads the whole window here.
    Link,
    /// Likewise, with a form.
    Form,
    /// A page of the login's, on another of its sites.
    Partner,
    /// Any other page. It could be one that asks without credentials and may read the answer,
    /// which looks just the same here.
    Foreign,
}

impl Reach {
    pub fn of(head: &Parts, login: &Login) -> Self {
        let header = |name| head.headers.get(name).map(|line| line.to_str().unwrap_or_default());
        if head.method == Method::OPTIONS && header("access-control-request-method").is_some() {
            return Self::Foreign;
        }
        let is_from_login = header("origin").map(|origin| is_among(origin, login));
        match (header("sec-fetch-site"), is_from_login) {
            (Some("none" | "same-origin"), _) => Self::Own,
            // Chromium's WebSocket handshake has only an origin.
            (None | Some("same-site"), None | Some(true)) => Self::Own,
            _ if header("sec-fetch-dest") == Some("document") => {
                if head.method.is_safe() {
                    Self::Link
                } else {
                    Self::Form
                }
            }
            (_, Some(true)) => Self::Partner,
            _ => Self::Foreign,
        }
    }

    pub fn carries(self, rule: SameSite) -> bool {
        match self {
            Self::Own => true,
            Self::Link => rule != SameSite::Strict,
            Self::Form | Self::Partner => rule == SameSite::None,
            Self::Foreign => false,
        }
    }

    /// Whether its response may set such a cookie.
    pub fn may_set(self, rule: SameSite) -> bool {
        matches!(self, Self::Link | Self::Form) || self.carries(rule)
    }
}

fn is_among(origin: &str, login: &Login) -> bool {
    let Some(authority) = origin.strip_prefix("https://") else { return false };
    let (host, port) = authority.split_once(':').unwrap_or((authority, "443"));
    matches!((host.parse::<Host>(), port.parse()), (Ok(host), Ok(port)) if login.covers(&host, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_logins_own_pages_and_navigations_reach_it() {
        let mut login = Login::new("work");
        login.hosts = ["a.test", "app.a.test", "c.test"].map(|it| it.parse().unwrap()).into();
        for (method, site, dest, origin, reach) in [
            ("GET", "", "", "", Reach::Own),
            ("GET", "none", "document", "", Reach::Own),
            ("POST", "same-origin", "document", "null", Reach::Own),
            ("GET", "same-site", "image", "", Reach::Own),
            ("POST", "same-site", "empty", "https://app.a.test", Reach::Own),
            ("GET", "same-site", "empty", "https://users.a.test", Reach::Foreign),
            ("GET", "", "", "https://a.test", Reach::Own),
            ("GET", "", "", "https://a.test:8443", Reach::Foreign),
            ("GET", "", "", "http://a.test", Reach::Foreign),
            ("GET", "", "", "https://b.test", Reach::Foreign),
            ("GET", "", "", "null", Reach::Foreign),
            ("GET", "cross-site", "document", "", Reach::Link),
            ("POST", "cross-site", "document", "https://b.test", Reach::Form),
            ("GET", "cross-site", "iframe", "", Reach::Foreign),
            ("GET", "cross-site", "image", "", Reach::Foreign),
            ("GET", "cross-site", "empty", "https://b.test", Reach::Foreign),
            ("GET", "cross-site", "empty", "https://c.test", Reach::Partner),
        ] {
            let mut request = hyper::Request::builder().method(method);
            let headers = [("sec-fetch-site", site), ("sec-fetch-dest", dest), ("origin", origin)];
            for (name, value) in headers.into_iter().filter(|(_, value)| !value.is_empty()) {
                request = request.header(name, value);
            }
            let (head, ()) = request.body(()).unwrap().into_parts();
            assert_eq!(Reach::of(&head, &login), reach, "{method} {headers:?}");
        }
    }
}
