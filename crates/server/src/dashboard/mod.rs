//! The dashboard: a page that calls the API with its user's token, and the routes that only it
//! needs.
//!
//! The page's own files hold no data, so they need no token.

mod activity;
mod digest;
mod output;
mod reviews;

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::get;

use crate::api::Routes;
use crate::http::Shared;

/// Only our own files run, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

pub fn pages() -> Router<Shared> {
    let files = files![
        "index.html",
        "icon.svg",
        "style.css",
        "activity.js",
        "api.js",
        "app.js",
        "dom.js",
        "format.js",
        "live.js",
        "plot.js",
        "reviews.js",
        "sandbox.js",
        "sandboxes.js",
        "timeline.js",
        "usage.js"
    ];
    files.into_iter().fold(Router::new(), |router, (name, contents)| {
        let (path, media_type) = match name.rsplit('.').next() {
            Some("html") => ("/".into(), "text/html; charset=utf-8"),
            Some("svg") => (format!("/dashboard/{name}"), "image/svg+xml"),
            Some("css") => (format!("/dashboard/{name}"), "text/css; charset=utf-8"),
            _ => (format!("/dashboard/{name}"), "text/javascript; charset=utf-8"),
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-cache"),
            // A sandbox's page may be of the same site. It gets no handle on this window.
            (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
            (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
        ];
        router.route(&path, get(async move || (headers, contents)))
    })
}

/// Its part of the API.
pub fn routes() -> Routes {
    Routes::new().merge(activity::routes()).merge(output::routes()).merge(reviews::routes())
}
