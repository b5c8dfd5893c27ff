//! What passing a request on takes, to a sandbox's port or to another pod.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Response, StatusCode, Uri, Version, header};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// The host that a request names, in either version of HTTP.
pub fn host<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Option<&'a str> {
    uri.authority().map(|it| it.as_str()).or_else(|| headers.get(header::HOST)?.to_str().ok())
}

/// Makes it one of HTTP/1.1 for the next hop. Returns the client's side of an upgrade.
pub fn prepare(request: &mut Request) -> Option<OnUpgrade> {
    let outer = request.headers().contains_key(header::UPGRADE).then(|| upgrade::on(&mut *request));
    let host = host(request.uri(), request.headers()).and_then(|it| HeaderValue::from_str(it).ok());
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    drop_hop_by_hop(request.headers_mut(), outer.is_some());
    host.and_then(|host| request.headers_mut().insert(header::HOST, host));
    outer
}

/// Makes it fit for the client. If it switches protocols, both sides are joined until `end`.
pub fn finish<B>(outer: Option<OnUpgrade>, response: &mut Response<B>, end: CancellationToken) {
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    drop_hop_by_hop(response.headers_mut(), switches);
    if let Some(outer) = outer.filter(|_| switches) {
        let inner = upgrade::on(response);
        tokio::spawn(end.run_until_cancelled_owned(async move {
            let (outer, inner) = tokio::try_join!(outer, inner).ok()?;
            let (mut outer, mut inner) = (TokioIo::new(outer), TokioIo::new(inner));
            tokio::io::copy_bidirectional(&mut outer, &mut inner).await.ok()
        }));
    }
}

fn drop_hop_by_hop(headers: &mut HeaderMap, upgrades: bool) {
    let stays = |name: &&str| upgrades && matches!(*name, "connection" | "upgrade");
    HOP_BY_HOP.into_iter().filter(|name| !stays(name)).for_each(|name| _ = headers.remove(name));
}

/// Breaks `body` off at `end`. It ends in an error, so that the client does not take it for whole.
pub fn cut_at(body: Body, end: impl Future<Output = &'static str> + Send + 'static) -> Body {
    let frames = BodyStream::new(body).take_until(Box::pin(end));
    let frames = stream::unfold(frames, async |mut frames| {
        let frame = frames.next().await;
        Some((frame.or_else(|| Some(Err(axum::Error::new(frames.take_result()?))))?, frames))
    });
    Body::new(StreamBody::new(frames.fuse()))
}
