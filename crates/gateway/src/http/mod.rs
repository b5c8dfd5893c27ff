//! Relays a connection to port 80, on which every request must name the host that was dialled.
//!
//! Requests are checked strictly. Responses are followed only to put a refusal in its turn and to
//! see a WebSocket begin; one that cannot be followed is passed on, and the checks go on.

mod body;
mod origin;
mod request;
pub mod response;

use std::io;

use bulkhead_plan::event::{Decision, Kind, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

pub use self::body::Body;
pub use self::origin::Origin;
use self::request::Request;
pub use self::request::{Refusal, parse, tokens};
use self::response::Response;
use crate::connection::{Connection, refused};
use crate::decide::Grant;
use crate::relay::{Break, Flow, Relay};
use crate::stream::Stream;
use crate::{dial, limits};

/// What the client is owed next.
enum Turn {
    /// The server's response. `switched` is told if it begins a WebSocket.
    Response { answers_head: bool, switched: Option<oneshot::Sender<()>> },
    /// Our own, which ends the connection.
    Forbidden(Vec<u8>),
}

/// How passing a body on ended.
enum Passed {
    Whole,
    CutShort,
    Ambiguous,
}

pub async fn serve(connection: &Connection, grant: &Grant, inside: &Stream) -> io::Result<()> {
    serve_from(connection, grant, inside, Vec::new()).await
}

/// The same for a proxy's client, whose one request has already come as `pending`.
pub async fn serve_from(
    connection: &Connection,
    grant: &Grant,
    inside: &Stream,
    mut pending: Vec<u8>,
) -> io::Result<()> {
    let dialled = Origin { host: grant.host().clone(), port: grant.port(), tls: false };
    let judge = Judge { connection, dialled, inside, takes_one: !pending.is_empty() };

    // Nothing is looked up or dialled for a connection whose first request is refused.
    let first = match timeout(limits::HANDSHAKE, judge.next(&mut pending)).await?? {
        Some(Ok(request)) => request,
        Some(Err(forbidden)) => {
            inside.send(&forbidden).await?;
            inside.finish();
            connection.upload_done();
            discard(inside).await;
            return Err(refused());
        }
        None => {
            inside.finish();
            return Ok(());
        }
    };
    let outside = dial::granted(connection, grant).await?;
    let relay = Relay { connection, inside, outside: &outside };
    let (up, down) = relay.flows(pending);
    let (owed, turns) = mpsc::channel(limits::PIPELINED);
    relay.run(pass_requests(&judge, first, up, owed), pass_responses(down, turns)).await
}

struct Judge<'a> {
    connection: &'a Connection,
    dialled: Origin,
    inside: &'a Stream,
    takes_one: bool,
}

impl Judge<'_> {
    /// The same as [`Judge::next`], after the first. A proxy's client may send a request for any
    /// host before it sees us close. That gets no answer, so it is repeated on a new connection.
    async fn further(&self, pending: &mut Vec<u8>) -> io::Result<Option<Result<Request, Vec<u8>>>> {
        if !self.takes_one {
            return self.next(pending).await;
        }
        let came = !pending.is_empty() || self.inside.fill(pending).await? > 0;
        Ok(came.then(|| Err(Vec::new())))
    }

    /// Reads and decides the next request. The inner error is the response that refuses it.
    async fn next(&self, pending: &mut Vec<u8>) -> io::Result<Option<Result<Request, Vec<u8>>>> {
        loop {
            match parse(pending, &self.dialled) {
                Ok(Some(request)) => {
                    let event = self.connection.request(&request.method, &request.target);
                    if !self.connection.decide_on(event, Decision::allow(Reason::SameName, None)) {
                        return Err(refused());
                    }
                    return Ok(Some(Ok(request)));
                }
                Err(refusal) => return Ok(Some(Err(self.refuse(refusal)))),
                Ok(None) if self.inside.fill(pending).await? == 0 => return Ok(None),
                Ok(None) => {}
            }
        }
    }

    /// Records a refusal, and returns the response that explains it.
    fn refuse(&self, Refusal { reason, claimed }: Refusal) -> Vec<u8> {
        let mut event = self.connection.event(Kind::Request);
        event.claimed = claimed;
        let text = self.dialled.explain(&event, reason);
        self.connection.decide_on(event, Decision::refuse(reason, None));
        let head = "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close";
        format!("{head}\r\nContent-Length: {}\r\n\r\n{text}", text.len()).into_bytes()
    }
}

async fn pass_requests(
    judge: &Judge<'_>,
    mut request: Request,
    mut flow: Flow<'_>,
    owed: mpsc::Sender<Turn>,
) -> Result<(), Break> {
    loop {
        let (switched, switch) = request.wants_websocket.then(oneshot::channel).unzip();
        // This fails when responses are no longer followed, and then none can switch protocols.
        let _ =
            owed.send(Turn::Response { answers_head: request.method == "HEAD", switched }).await;
        let head_length = request.head.len();
        flow.pending.splice(..request.length, request.head);
        match pass_message(&mut flow, head_length, request.body).await? {
            Passed::Whole => {}
            Passed::CutShort => return Ok(()),
            // Part of the request is out, and the server may be answering, so a 403 has no place.
            Passed::Ambiguous => {
                judge.refuse(Reason::BadRequest.into());
                return Err(Break::Source(refused()));
            }
        }
        if let Some(switch) = switch
            && switch.await.is_ok()
        {
            return flow.pass_all().await;
        }
        request = match judge.further(&mut flow.pending).await.map_err(Break::Source)? {
            Some(Ok(request)) => request,
            Some(Err(forbidden)) => {
                judge.connection.upload_done();
                if owed.send(Turn::Forbidden(forbidden)).await.is_ok() {
                    owed.closed().await;
                    discard(judge.inside).await;
                }
                return Ok(());
            }
            None => return Ok(()),
        };
    }
}

async fn pass_responses(mut flow: Flow<'_>, mut turns: mpsc::Receiver<Turn>) -> Result<(), Break> {
    loop {
        let turn = tokio::select! {
            biased;
            turn = turns.recv() => turn,
            // A turn is queued before its request is sent, so with none the server spoke unasked.
            more = async { Ok(!flow.pending.is_empty() || flow.fill().await?) } => {
                more?;
                turns.try_recv().ok()
            }
        };
        match turn {
            Some(Turn::Response { answers_head, switched }) => {
                if !pass_response(&mut flow, answers_head, switched).await? {
                    break;
                }
            }
            Some(Turn::Forbidden(response)) => {
                flow.pending = response;
                return flow.forward(flow.pending.len()).await;
            }
            None => break,
        }
    }
    drop(turns);
    flow.pass_all().await
}

/// Passes on one response. Returns whether another may follow.
async fn pass_response(
    flow: &mut Flow<'_>,
    answers_head: bool,
    switched: Option<oneshot::Sender<()>>,
) -> Result<bool, Break> {
    loop {
        match response::parse(&flow.pending, answers_head) {
            Response::Partial if flow.fill().await? => {}
            Response::Interim(length) => flow.forward(length).await?,
            Response::Final(length, body) => {
                return Ok(matches!(pass_message(flow, length, body).await?, Passed::Whole));
            }
            Response::WebSocket => {
                let _ = switched.map(|requests| requests.send(()));
                return Ok(false);
            }
            Response::Partial | Response::OtherProtocol | Response::Unframed => return Ok(false),
        }
    }
}

/// Passes on a head, which is the first `checked` pending bytes, and its body.
async fn pass_message(
    flow: &mut Flow<'_>,
    mut checked: usize,
    mut body: Body,
) -> Result<Passed, Break> {
    loop {
        let Ok(more) = body.advance(&flow.pending[checked..]) else { return Ok(Passed::Ambiguous) };
        flow.forward(checked + more).await?;
        checked = 0;
        if let Some(count) = body.take_opaque(limits::BUFFER_BYTES as u64)
            && !flow.pass(count).await?
        {
            return Ok(Passed::CutShort);
        }
        if body == Body::DONE {
            return Ok(Passed::Whole);
        }
        if flow.pending.contains(&b'\n') {
            continue;
        }
        if !flow.fill().await? {
            return Ok(Passed::CutShort);
        }
    }
}

/// Reads and drops what a refused client still sends. Closing on it would reset the connection
/// before the client has read the refusal.
pub async fn discard(inside: &Stream) {
    let until_the_end = async { while let Ok(1..) = inside.fill(&mut Vec::new()).await {} };
    let _ = timeout(limits::STALL, until_the_end).await;
}
