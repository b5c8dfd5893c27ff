//! Serves inspected HTTP. Each connection inside has one outside, in the same version, and the two
//! end together.

mod decode;
mod download;
mod exchange;
mod guard;
mod upload;
mod websocket;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::Poll;

use bytes::BytesMut;
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::exchange::{Exchanges, Sender, Switch};
use self::guard::Guard;
use super::Session;
use crate::limits;
use crate::link::Link;

/// hyper finds an HTTP/2 error in the chain of sources, and passes its code on.
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn serve_http1(session: Session, inside: Link, outside: Link) -> io::Result<()> {
    let buffer = if session.wide { limits::WIDE_BUFFER_BYTES } else { 2 * limits::HEAD_BYTES };
    let (sender, upstream) = client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .max_headers(limits::HEADERS)
        .max_buf_size(buffer)
        .handshake(TokioIo::new(outside))
        .await
        .map_err(io::Error::other)?;
    let exchanges = Rc::new(Exchanges::new(session, Sender::Http1(sender.into())));
    let service = service_fn(|request| Box::pin(exchanges.answer(request)));
    let mut downstream = server::conn::http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .max_headers(limits::HEADERS)
        .max_buf_size(buffer)
        .serve_connection(TokioIo::new(Guard::new(inside, exchanges.clone())), service);

    let (mut running, mut finished) = (Some(upstream), None);
    let served = poll_fn(|context| {
        if let Some(Poll::Ready(end)) = running.as_mut().map(|it| it.poll_without_shutdown(context))
        {
            finished = running.take().filter(|_| end.is_ok()).map(|it| it.into_parts());
            if exchanges.switch.get() == Switch::No {
                Pin::new(&mut downstream).graceful_shutdown();
            }
        }
        downstream.poll_without_shutdown(context)
    });
    let served = served.await;
    exchanges.record_unanswered();
    served.map_err(io::Error::other)?;

    let client = downstream.into_parts();
    let mut inside = client.io.into_inner().into_link();
    let server = finished.or(running.map(|it| it.into_parts()));
    let mut outside = server.map(|server| {
        let mut link = server.io.into_inner();
        link.pending = BytesMut::from(&[&server.read_buf[..], &link.pending].concat()[..]);
        link
    });
    if let Some(outside) = outside.take_if(|_| exchanges.switch.get() == Switch::Done) {
        return websocket::relay(&exchanges.session, inside, outside).await;
    }
    inside.shutdown().await?;
    let _ = timeout(limits::STALL, async {
        if let Some(mut outside) = outside {
            // The server may be gone already.
            let _ = outside.shutdown().await;
        }
        exchanges.session.connection.upload_done();
        // Closing on a client that is still sending would reset it before it has read its answer.
        while let Ok(true) = inside.fill().await {
            inside.pending.clear();
        }
    })
    .await;
    Ok(())
}

pub async fn serve_http2(session: Session, inside: Link, outside: Link) -> io::Result<()> {
    let window = if session.wide { limits::WIDE_WINDOW_BYTES } else { limits::WINDOW_BYTES };
    let head_bytes = limits::HEAD_BYTES as u32;
    let tasks = Rc::new(RefCell::new(JoinSet::new()));
    let executor = Tasks(Rc::downgrade(&tasks));
    let (sender, upstream) = client::conn::http2::Builder::new(executor.clone())
        .initial_stream_window_size(window)
        // Room for other streams while the client leaves a few unread.
        .initial_connection_window_size(4 * window)
        .max_header_list_size(head_bytes)
        .max_send_buf_size(limits::LINK_BYTES)
        .handshake(TokioIo::new(outside))
        .await
        .map_err(io::Error::other)?;
    let exchanges = Rc::new(Exchanges::new(session, Sender::Http2(sender)));
    let service = service_fn(move |request| {
        let exchanges = exchanges.clone();
        async move { exchanges.answer(request).await }
    });
    let downstream = server::conn::http2::Builder::new(executor)
        .auto_date_header(false)
        .initial_stream_window_size(window / 4)
        .initial_connection_window_size(window)
        .max_concurrent_streams(limits::STREAMS)
        .max_header_list_size(head_bytes)
        .max_send_buf_size(limits::LINK_BYTES)
        .serve_connection(TokioIo::new(inside), service);
    let served = async move {
        let mut downstream = pin!(downstream);
        tokio::select! {
            served = &mut downstream => return served,
            _ = upstream => downstream.as_mut().graceful_shutdown(),
        }
        downstream.await
    };
    let served = served.await;
    // With the client gone, the streams are cancelled and the server is told goodbye.
    let mut rest = tasks.take();
    let _ = timeout(limits::STALL, async { while rest.join_next().await.is_some() {} }).await;
    served.map_err(io::Error::other)
}

/// Runs hyper's tasks so that they end with their connection, as when its grant is withdrawn.
#[derive(Clone)]
struct Tasks(Weak<RefCell<JoinSet<()>>>);

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        if let Some(tasks) = self.0.upgrade() {
            let mut tasks = tasks.borrow_mut();
            while tasks.try_join_next().is_some() {}
            tasks.spawn_local(task);
        }
    }
}
