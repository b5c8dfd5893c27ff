//! Ways into the private parsers, for `fuzz/`. Nothing here opens a socket, and none of it is API.

use std::io;
use std::sync::Arc;
use std::task::Poll;

use bulkhead_plan::Network;
use bulkhead_plan::event::Event;
use bulkhead_plan::host::Host;
use bulkhead_plan::request::RequestRule;

use crate::http::{self, Body, Origin};
pub use crate::inspect::fuzzing::{Protocol, inspect};
use crate::setup::Setup;
use crate::shared::Shared;
use crate::{Control, Sink};

struct Unrecorded;

impl Sink for Unrecorded {
    fn record(&self, _: Event) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn shared(network: &Network, setup: Setup) -> Shared {
    Shared::new(Control::new(network.clone(), Arc::new(Unrecorded)), setup, None)
}

/// The name server's reply.
pub fn dns(network: &Network, message: &[u8]) -> Option<Vec<u8>> {
    crate::dns::answer(&shared(network, Setup::default()), message)
}

/// What a whole and well-formed TLS hello names, when it comes `step` bytes at a time.
pub fn hello(bytes: &[u8], step: usize) -> Option<Option<Host>> {
    let mut hello = crate::tls::Hello::default();
    bytes.chunks(step).find_map(|piece| match hello.feed(piece) {
        Poll::Ready(name) => Some(name.ok()),
        Poll::Pending => None,
    })?
}

/// What goes out for a whole request to port 80 of `host`, when its body comes `step` bytes at a
/// time.
pub fn request(host: &Host, bytes: &[u8], step: usize) -> Option<Vec<u8>> {
    let request =
        http::parse(bytes, &Origin { host: host.clone(), port: 80, tls: false }).ok()??;
    let (mut body, mut checked, mut came) = (request.body, request.length, request.length);
    while body != Body::DONE {
        came = (came < bytes.len()).then(|| bytes.len().min(came + step))?;
        checked += body.advance(&bytes[checked..came]).ok()?;
    }
    Some([&request.head, &bytes[request.length..checked]].concat())
}

/// The length of a response, if it is whole and its end can be told.
pub fn response(bytes: &[u8]) -> Option<usize> {
    let http::response::Response::Final(head, mut body) = http::response::parse(bytes, false)
    else {
        return None;
    };
    let length = head + body.advance(&bytes[head..]).ok()?;
    (body == Body::DONE).then_some(length)
}

/// Where a proxy's client wants to go, and the head that is sent on unless it wants a tunnel.
pub fn opening(bytes: &[u8]) -> Option<(Host, u16, Option<Vec<u8>>)> {
    crate::forward::parse(bytes).ok()?.map(|it| (it.host, it.port, it.head))
}

/// Whether `rules` let a request through.
pub fn passes(rules: &[&RequestRule], method: &str, path: &str) -> bool {
    crate::inspect::rules::judge(rules, method, path).is_ok()
}
