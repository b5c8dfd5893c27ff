//! Finds the pass to a sandbox's ports in a request, so that the sandbox never sees it.

use hyper::Request;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::{InvalidUriParts, Uri};

/// The query parameter, and the cookie, that carry a pass.
pub const PASS: &str = "bulkhead_token";
const PASS_HEADERS: [&str; 2] = ["x-bulkhead-token", "e2b-traffic-access-token"];

/// Takes every form of the pass out of a request. Says whether it came in the URL.
pub fn take_pass<B>(
    request: &mut Request<B>,
    own_host: Option<&str>,
) -> Result<(Option<String>, bool), InvalidUriParts> {
    let value = |pair: &str| Some(pair.trim().strip_prefix(PASS)?.strip_prefix('=')?.to_owned());
    let in_url = request.uri().query().and_then(|query| query.split('&').find_map(value));
    if in_url.is_some() {
        let rest = request.uri().query().into_iter().flat_map(|it| it.split('&'));
        let rest = rest.filter(|it| value(it).is_none()).collect::<Vec<_>>().join("&");
        let mut parts = request.uri().clone().into_parts();
        let path =
            format!("{}{}{rest}", request.uri().path(), if rest.is_empty() { "" } else { "?" });
        parts.path_and_query = path.parse().ok();
        *request.uri_mut() = Uri::from_parts(parts)?;
    }

    let headers = request.headers_mut();
    let in_header = PASS_HEADERS.map(|name| headers.remove(name)).into_iter().flatten().next();
    let cookies =
        headers.get_all(header::COOKIE).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
    let cookies = cookies.collect::<Vec<_>>().join("; ");
    let others =
        cookies.split(';').map(str::trim).filter(|it| !it.is_empty() && value(it).is_none());
    match HeaderValue::try_from(others.collect::<Vec<_>>().join("; ")) {
        Ok(others) if !others.is_empty() => headers.insert(header::COOKIE, others),
        _ => headers.remove(header::COOKIE),
    };
    // Other sandboxes' pages are of the same site, so a browser sends the cookie for them too.
    let text = |name| headers.get(name).map(|it: &HeaderValue| it.to_str().unwrap_or_default());
    let from_itself = matches!(text("sec-fetch-site"), None | Some("same-origin" | "none"))
        && text("origin").is_none_or(|it| it.split_once("://").map(|it| it.1) == own_host);
    let in_cookie = cookies.split(';').find_map(value).filter(|_| from_itself);
    let came_in_url = in_url.is_some();
    let in_header = in_header.and_then(|it| it.to_str().ok().map(String::from));
    Ok((in_url.or(in_header).or(in_cookie), came_in_url))
}
