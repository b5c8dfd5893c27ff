//! A response, on its way in: streamed, with the handle in place of each echo.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};

use super::Failure;
use super::decode::Filter;
use crate::limits;
use crate::secrets::Bound;
use crate::secrets::scrub::{Hold, Length, Needles};

/// Pieces of a body that are joined into one.
const GATHERED: usize = 64;

/// Keeps the server from answering in a form that could hide an echo.
pub fn ask_for_readable(headers: &mut HeaderMap) {
    if let Some(accepted) = headers.get(header::ACCEPT_ENCODING) {
        let items = accepted.to_str().unwrap_or_default().split(',').map(str::trim);
        let is_readable = |item: &&str| {
            let name = item.split(';').next().unwrap_or_default().trim();
            ["gzip", "deflate", "identity"].iter().any(|own| name.eq_ignore_ascii_case(own))
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = items.partition(is_readable);
        if !dropped.is_empty() {
            let kept = HeaderValue::try_from(kept.join(", ")).ok().filter(|it| !it.is_empty());
            let kept = kept.unwrap_or(HeaderValue::from_static("identity"));
            headers.insert(header::ACCEPT_ENCODING, kept);
        }
    }
    for name in ["grpc-accept-encoding", "connect-accept-encoding", "sec-websocket-extensions"] {
        headers.remove(name);
    }
}

/// Prepares a server's response for the sandbox.
pub fn pass(
    response: Response<Incoming>,
    bound: &Rc<Bound>,
    turn: OwnedSemaphorePermit,
) -> io::Result<Response<Reply>> {
    let (mut head, body) = response.into_parts();
    let mut filter = None;
    if bound.may_echo() {
        let needles = bound.needles()?;
        scrub_headers(&mut head.headers, &needles);
        let phrase = head.extensions.get::<ReasonPhrase>();
        if phrase.is_some_and(|it| needles.replace(it.as_bytes(), Length::Free).is_some()) {
            head.extensions.remove::<ReasonPhrase>();
        }
        if !body.is_end_stream() {
            let Some(made) = Filter::new(&mut head.headers, bound, needles.keep_length()) else {
                let text = "Bulkhead withheld this response: it cannot read its encoding, \
                            which could hide a secret.\n";
                return Ok(Reply::text(StatusCode::BAD_GATEWAY, text.into()));
            };
            filter = Some(made);
        }
    }
    let download = Download {
        body,
        filter,
        bound: bound.clone(),
        input: Bytes::new(),
        after: None,
        pause: None,
        last: None,
        ended: false,
        _turn: turn,
    };
    Ok(Response::from_parts(head, Reply::Passed(Box::new(download))))
}

fn scrub_headers(headers: &mut HeaderMap, needles: &Needles) {
    let names = headers.keys().filter(|name| needles.are_in_folded(name.as_ref()));
    for name in names.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        if let Some(scrubbed) = needles.replace(value.as_bytes(), Length::Free) {
            *value = scrubbed.try_into().unwrap_or(HeaderValue::from_static(""));
        }
    }
}

/// The body of a response to the sandbox.
pub enum Reply {
    /// Our own.
    Text(Option<Bytes>),
    Passed(Box<Download>),
}

impl Reply {
    pub fn text(status: StatusCode, text: String) -> Response<Self> {
        let mut response = Response::new(Self::Text(Some(text.into())));
        *response.status_mut() = status;
        let plain = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(header::CONTENT_TYPE, plain);
        response
    }
}

type Received = Option<hyper::Result<Frame<Bytes>>>;

pub struct Download {
    body: Incoming,
    filter: Option<Filter>,
    bound: Rc<Bound>,
    /// Received, and not yet filtered.
    input: Bytes,
    /// What came right after `input`, and is not data.
    after: Option<Received>,
    /// Runs while the server is silent and the filter holds something back.
    pause: Option<Pin<Box<Sleep>>>,
    /// The trailers or the error, which follow what the filter held.
    last: Option<Result<Frame<Bytes>, Failure>>,
    ended: bool,
    _turn: OwnedSemaphorePermit,
}

impl Download {
    /// The next bytes for the sandbox, of which there may be none.
    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Failure>> {
        if self.input.is_empty() {
            let after = self.after.take().map(Poll::Ready);
            let Poll::Ready(frame) =
                after.unwrap_or_else(|| Pin::new(&mut self.body).poll_frame(context))
            else {
                return self.poll_pause(context);
            };
            self.pause = None;
            match frame.transpose()?.map(Frame::into_data) {
                Some(Ok(piece)) => self.input = self.gather(piece, context),
                end => return Poll::Ready(self.end(end.and_then(Result::err))),
            }
        }
        let Some(filter) = &mut self.filter else {
            return Poll::Ready(Ok(std::mem::take(&mut self.input)));
        };
        Poll::Ready(Ok(filter.step(&mut self.input, self.body.is_end_stream())?))
    }

    /// Joins small pieces that have already arrived, since each would be written by itself.
    fn gather(&mut self, first: Bytes, context: &mut Context<'_>) -> Bytes {
        let (mut length, mut more) = (first.len(), Vec::new());
        while length < limits::LINK_BYTES
            && first.len() <= limits::BUFFER_BYTES
            && more.len() < GATHERED
        {
            match Pin::new(&mut self.body).poll_frame(context) {
                Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                    let piece = frame.into_data().unwrap_or_default();
                    length += piece.len();
                    more.push(piece);
                }
                Poll::Ready(other) => {
                    self.after = Some(other);
                    break;
                }
                Poll::Pending => break,
            }
        }
        if more.is_empty() {
            return first;
        }
        more.insert(0, first);
        more.concat().into()
    }

    /// Lets go of an unfinished line once the server has paused, so that a stream stays a stream.
    fn poll_pause(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Failure>> {
        let Some(filter) = self.filter.as_mut().filter(|filter| filter.holds_some()) else {
            return Poll::Pending;
        };
        let pause = self.pause.get_or_insert_with(|| Box::pin(sleep(limits::PAUSE)));
        ready!(pause.as_mut().poll(context));
        match filter.release(Hold::Beginning)? {
            released if released.is_empty() => Poll::Pending,
            released => Poll::Ready(Ok(released)),
        }
    }

    fn end(&mut self, trailers: Option<Frame<Bytes>>) -> Result<Bytes, Failure> {
        self.ended = true;
        if let Some(mut trailers) = trailers.and_then(|frame| frame.into_trailers().ok()) {
            if self.bound.jar.is_some() {
                trailers.remove(header::SET_COOKIE);
            }
            if self.bound.may_echo() {
                scrub_headers(&mut trailers, &*self.bound.needles()?);
            }
            self.last = Some(Ok(Frame::trailers(trailers)));
        }
        Ok(self.filter.as_mut().map(Filter::finish).transpose()?.unwrap_or_default())
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let download = match self.get_mut() {
            Self::Text(text) => return Poll::Ready(text.take().map(Frame::data).map(Ok)),
            Self::Passed(download) => download,
        };
        while !download.ended {
            match ready!(download.poll_piece(context)) {
                Ok(piece) if piece.is_empty() => {}
                Ok(piece) => return Poll::Ready(Some(Ok(Frame::data(piece)))),
                // hyper drops what it has not written when a body fails, so it gets a moment.
                Err(error) => {
                    (download.ended, download.last) = (true, Some(Err(error)));
                    download.pause = Some(Box::pin(sleep(limits::BEFORE_ABORT)));
                }
            }
        }
        if let Some(pause) = &mut download.pause {
            ready!(pause.as_mut().poll(context));
        }
        Poll::Ready(download.last.take())
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Text(text) => text.is_none(),
            Self::Passed(it) if it.ended => it.last.is_none(),
            Self::Passed(it) => {
                it.filter.is_none() && it.after.is_none() && it.body.is_end_stream()
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Text(text) => SizeHint::with_exact(text.as_ref().map_or(0, Bytes::len) as u64),
            // A length that still holds is in the head.
            Self::Passed(_) => SizeHint::default(),
        }
    }
}
