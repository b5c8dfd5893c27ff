//! A request's body. It goes out unchanged, and is only watched.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bulkhead_plan::event::{Kind, Reason};
use bulkhead_plan::secret::Secret;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Failure;
use crate::connection::{Connection, refused};
use crate::{limits, secrets};

pub struct Upload {
    body: Incoming,
    /// The whole body, if it was read ahead, and its share of the memory for that.
    ahead: Option<(Bytes, OwnedSemaphorePermit)>,
    connection: Rc<Connection>,
    recorded: usize,
    /// The end of the last piece, where a handle may have begun.
    tail: Vec<u8>,
    /// The secrets whose handles have been seen in it.
    quoted: Vec<String>,
}

impl Upload {
    pub fn new(body: Incoming, connection: &Rc<Connection>) -> Self {
        let connection = connection.clone();
        Self { body, ahead: None, connection, recorded: 0, tail: Vec::new(), quoted: Vec::new() }
    }

    /// Reads the whole body ahead, unless it is too large.
    pub async fn buffer(&mut self) -> Result<Option<&[u8]>, Failure> {
        let most = self.body.size_hint().upper().unwrap_or(limits::SIGNED_BYTES.into());
        let Some(most) = u32::try_from(most).ok().filter(|most| *most <= limits::SIGNED_BYTES)
        else {
            return Ok(None);
        };
        let room = self.connection.shared.signed_bytes.clone().acquire_many_owned(most).await?;
        let mut whole = Vec::with_capacity(most as usize);
        while let Some(frame) = next(&mut self.body).await {
            match frame?.into_data() {
                Ok(piece) if whole.len() + piece.len() <= most as usize => whole.extend(piece),
                _ => return Ok(None),
            }
        }
        Ok(Some(&self.ahead.insert((whole.into(), room)).0))
    }

    /// Lets a refused client send on for a while. Some take the reset of their stream for a
    /// failure, and never show the refusal.
    pub fn discard(self) {
        let mut body = self.body;
        if !body.is_end_stream() {
            let drain = async move { while let Some(Ok(_)) = next(&mut body).await {} };
            spawn_local(timeout(limits::STALL, drain));
        }
    }

    /// Records what the plan asks for, before it goes out.
    fn watch(&mut self, piece: &[u8]) -> Result<(), Failure> {
        let (connection, shared) = (&self.connection, &self.connection.shared);
        let wanted = piece.len().min(limits::RECORDED_BODY_BYTES - self.recorded);
        if shared.plan().record_bodies && wanted > 0 {
            self.recorded += wanted;
            let mut event = connection.event(Kind::Body);
            event.body = Some(String::from_utf8_lossy(&piece[..wanted]).into_owned());
            shared.record(event)?;
        }
        let all = &shared.setup.secrets;
        let Some(longest) = all.leases.iter().map(|lease| lease.handle().len()).max() else {
            return Ok(());
        };
        self.tail.extend(&piece[..piece.len().min(longest)]);
        for lease in all.handles_in(&self.tail).chain(all.handles_in(piece)) {
            if !self.quoted.contains(&lease.secret().name) {
                self.quoted.push(lease.secret().name.clone());
                if !secrets::record(connection, lease, Secret::IN_BODY, Reason::Misplaced) {
                    return Err(refused().into());
                }
            }
        }
        let last = if piece.len() > longest { piece } else { &self.tail };
        self.tail = last[last.len().saturating_sub(longest)..].to_vec();
        Ok(())
    }
}

async fn next(body: &mut Incoming) -> Option<hyper::Result<Frame<Bytes>>> {
    std::future::poll_fn(|context| Pin::new(&mut *body).poll_frame(context)).await
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let frame = match &mut self.ahead {
            Some((rest, _)) if rest.is_empty() => None,
            Some((rest, _)) => Some(Frame::data(rest.split_to(rest.len().min(limits::LINK_BYTES)))),
            None => ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?,
        };
        if let Some(piece) = frame.as_ref().and_then(Frame::data_ref) {
            self.watch(piece)?;
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.as_ref().map_or_else(|| self.body.is_end_stream(), |(rest, _)| rest.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        let ahead = self.ahead.as_ref().map(|(rest, _)| SizeHint::with_exact(rest.len() as u64));
        ahead.unwrap_or_else(|| self.body.size_hint())
    }
}
