//! Checks the HTTP/1 that a client sends before hyper reads it. hyper settles on one reading of
//! ambiguous framing, where we want to refuse it and say why.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bulkhead_plan::event::Reason;
use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, ReadBuf};

use super::exchange::Exchanges;
use crate::connection::refused;
use crate::http::{Body, parse};
use crate::link::{Link, write_through};

/// Takes the place of a refused head, so that the refusal is answered in its turn. No other head
/// lacks a `Host`.
const STAND_IN: &[u8] = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n";

pub struct Guard {
    link: Link,
    exchanges: Rc<Exchanges>,
    /// Checked, and not yet read.
    checked: Bytes,
    /// What comes next. There is nothing after a refusal.
    body: Option<Body>,
}

impl Guard {
    pub fn new(link: Link, exchanges: Rc<Exchanges>) -> Self {
        Self { link, exchanges, checked: Bytes::new(), body: Some(Body::DONE) }
    }

    pub fn into_link(self) -> Link {
        self.link
    }

    /// Moves the next head, or what has come of a body, to `checked`.
    fn check(&mut self, mut body: Body) -> io::Result<()> {
        let pending = &mut self.link.pending;
        if body != Body::DONE {
            let Ok(count) = body.advance(pending) else {
                self.exchanges.refusal.set(Some(Reason::BadRequest.into()));
                return Err(refused());
            };
            (self.checked, self.body) = (pending.split_to(count).freeze(), Some(body));
            return Ok(());
        }
        match parse(pending, &self.exchanges.session.origin) {
            Ok(None) => {}
            Ok(Some(request)) => {
                pending.advance(request.length);
                (self.checked, self.body) = (request.head.into(), Some(request.body));
            }
            Err(refusal) => {
                self.exchanges.refusal.set(Some(refusal));
                (self.checked, self.body) = (STAND_IN.into(), None);
            }
        }
        Ok(())
    }
}

impl AsyncRead for Guard {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.checked.is_empty() {
            let Some(body) = self.body else { return Poll::Pending };
            if !self.link.pending.is_empty() {
                self.check(body)?;
            }
            if self.checked.is_empty() && !ready!(self.link.poll_fill(context))? {
                break;
            }
        }
        let count = self.checked.len().min(out.remaining());
        out.put_slice(&self.checked.split_to(count));
        Poll::Ready(Ok(()))
    }
}

write_through!(Guard, link);
