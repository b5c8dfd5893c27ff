//! Tells a browser why a host is refused. All of it is answered here: with no [`Grant`], nothing in
//! this file can look the host up or dial it.
//!
//! [`Grant`]: crate::decide::Grant

use std::io;
use std::rc::Rc;

use bulkhead_plan::event::{Decision, Reason};
use bulkhead_plan::host::{Host, HostRule};
use httparse::EMPTY_HEADER;
use rustls::server::Acceptor;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::connection::{Connection, refused};
use crate::denials::allow_flag;
use crate::inspect::TLS_HANDSHAKE;
use crate::limits;
use crate::link::Link;
use crate::shared::Shared;
use crate::stream::Stream;

const HEAD: &str = "HTTP/1.1 403 Forbidden\r\n\
    Content-Type: text/html; charset=utf-8\r\n\
    Content-Security-Policy: default-src 'none'; style-src 'unsafe-inline'\r\n\
    Cache-Control: no-store\r\n\
    Connection: close\r\n";

/// Whether this sandbox gets a page for this decision.
pub fn applies(shared: &Shared, decision: &Decision) -> bool {
    shared.plan().blocked_pages && explains(decision)
}

/// Whether it is a refusal of a whole destination, which a page can explain.
pub fn explains(decision: &Decision) -> bool {
    use Reason::{Answered, DenyRule, NotAllowed, Tightened};
    !decision.allowed && matches!(decision.reason, NotAllowed | DenyRule | Tightened | Answered)
}

/// Answers a request for a page. Anything else is reset, as it is without this.
pub async fn serve(connection: Connection, host: Host, port: u16, why: Decision, inside: Stream) {
    connection.upload_done();
    // Elsewhere the client may be one that waits for the server to speak.
    let patience = if matches!(port, 80 | 443) { limits::HANDSHAKE } else { limits::STALL };
    let mut inside = Link::inside(Rc::new(inside));
    if let Ok(Ok(_)) = timeout(patience, inside.peek(1)).await {
        let answered = answer(&connection, &host, port, why, inside);
        _ = timeout(limits::HANDSHAKE, Box::pin(answered)).await;
    }
}

async fn answer(
    connection: &Connection,
    host: &Host,
    port: u16,
    why: Decision,
    mut inside: Link,
) -> io::Result<()> {
    if inside.pending.first() == Some(&TLS_HANDSHAKE) {
        let authority = connection.shared.setup.authority.as_ref().ok_or_else(refused)?;
        let hello = LazyConfigAcceptor::new(Acceptor::default(), inside).await?;
        inside = Link::tls(hello.into_stream(authority.server(host, None)?).await?);
    }
    let (event, wants_page) = loop {
        let mut headers = [EMPTY_HEADER; limits::HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&inside.pending).map_err(io::Error::other)?.is_complete() {
            let (method, target) = request.method.zip(request.path).ok_or_else(refused)?;
            let is_html = |kind: &[u8]| kind.starts_with(b"text/html");
            let wants_page = crate::http::tokens(request.headers, "accept").any(is_html);
            break (connection.request(method, target), wants_page);
        }
        if inside.pending.len() >= limits::HEAD_BYTES || !inside.fill().await? {
            return Err(refused());
        }
    };
    let page = page(host, port, &why);
    connection.decide_on(event, why);
    if !wants_page {
        return Err(refused());
    }
    let response = format!("{HEAD}Content-Length: {}\r\n\r\n{page}", page.len());
    inside.write_all(response.as_bytes()).await?;
    inside.shutdown().await?;
    // Closing on a form that is still being sent would reset the browser before it has the page.
    while inside.fill().await? {
        inside.pending.clear();
    }
    Ok(())
}

/// Nothing from the request is in it. A host or a rule holds no character that HTML reads.
fn page(host: &Host, port: u16, why: &Decision) -> String {
    let target = match port {
        80 | 443 => host.to_string(),
        _ => HostRule::exactly(host, port).to_string(),
    };
    let reason = match (why.reason, &why.rule) {
        (Reason::NotAllowed, _) => format!(
            "No rule of this sandbox allows it. Whoever starts the sandbox can allow it with:<br>\
             <code>{}</code>",
            allow_flag(&target)
        ),
        (_, Some(rule)) => format!("It is denied by the rule <code>{rule}</code>"),
        (reason, None) => format!("It is {reason}."),
    };
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<title>Blocked: {target}</title>\n\
         <style>body {{ font: 18px sans-serif; max-width: 40em; margin: 4em auto; \
         overflow-wrap: anywhere }}</style>\n\
         <h1>Bulkhead blocked {target}</h1>\n<p>{reason}</p>\n<p>Nothing was sent to it.</p>\n"
    )
}
