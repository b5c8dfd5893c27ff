//! Answers a sandbox's DNS from the rules alone. No query is ever passed on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::os::fd::{BorrowedFd, OwnedFd};

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use bulkhead_plan::host::{Host, HostName};
use bulkhead_plan::packet::dns_answer;
use hickory_proto::op::{Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use tokio::time::timeout;

use crate::shared::Shared;
use crate::stream::Stream;
use crate::{blocked, limits};

/// Short, because a name that is allowed on more ports later gets a new placeholder.
const TTL: u32 = 30;
/// A header and one question take at most 271 bytes, and nothing after them is read.
const QUERY_BYTES: usize = 512;

/// Answers one waiting datagram.
pub fn serve_datagram(
    shared: &Shared,
    queries: BorrowedFd,
    answers: &OwnedFd,
) -> Result<(), Errno> {
    let mut query = [0; QUERY_BYTES];
    let (length, _, sender) = net::recvfrom(queries, &mut query, RecvFlags::empty())?;
    let sender = sender.and_then(|sender| SocketAddrV4::try_from(sender).ok());
    if let (Some(sender), Some(answer)) = (sender, answer(shared, &query[..length])) {
        // A lost answer is asked for again.
        let _ = net::sendto(answers, &dns_answer(sender, &answer), SendFlags::empty(), &sender);
    }
    Ok(())
}

/// Answers queries over TCP until the client is done.
pub async fn serve_stream(shared: &Shared, client: &Stream) -> io::Result<()> {
    let mut pending = Vec::new();

    loop {
        while let Some((length, rest)) = pending.split_first_chunk()
            && let Some(query) = rest.get(..usize::from(u16::from_be_bytes(*length)))
        {
            let answer = answer(shared, query).ok_or(io::ErrorKind::InvalidData)?;
            pending.drain(..2 + query.len());
            let framed = [&(answer.len() as u16).to_be_bytes()[..], &answer].concat();
            timeout(limits::HANDSHAKE, client.send(&framed)).await??;
            shared.query_pace.step().await;
        }
        if timeout(limits::HANDSHAKE, client.fill(&mut pending)).await?? == 0 {
            client.finish();
            return Ok(());
        }
    }
}

/// The reply to a message, unless it is not even a query.
pub fn answer(shared: &Shared, message: &[u8]) -> Option<Vec<u8>> {
    let mut decoder = BinDecoder::new(message);
    let header = Header::read(&mut decoder).ok()?;
    if header.metadata.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(header.metadata.id, header.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&header.metadata);
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = match Query::read(&mut decoder) {
        _ if header.metadata.op_code != OpCode::Query => ResponseCode::NotImp,
        Ok(query) if header.counts.queries == 1 => {
            let (code, data) = resolve(shared, &query);
            reply.add_answers(data.map(|data| Record::from_rdata(query.name.clone(), TTL, data)));
            reply.add_query(query);
            code
        }
        _ => ResponseCode::FormErr,
    };
    reply.to_vec().ok()
}

/// Decides one question, and records the decision.
fn resolve(shared: &Shared, query: &Query) -> (ResponseCode, Option<RData>) {
    let name = host_name(query);
    let mut decision = name.as_ref().map_or(Decision::refuse(Reason::NotAHost, None), |name| {
        decide(shared, name, query.query_type)
    });
    let mut data = None;
    if let Some(name) = name.as_ref().filter(|_| decision.allowed) {
        match (decision.reason, query.query_type) {
            (Reason::Localhost, RecordType::A) => data = Some(Ipv4Addr::LOCALHOST.into()),
            (Reason::Localhost, RecordType::AAAA) => data = Some(Ipv6Addr::LOCALHOST.into()),
            (_, RecordType::A) => {
                match shared.names.borrow_mut().assign(name, &shared.rules().network) {
                    Some(placeholder) => data = Some(placeholder.into()),
                    None => decision = Decision::refuse(Reason::TooManyNames, None),
                }
            }
            _ => {}
        }
    }
    // The address leads only to a page that explains the refusal. A name without a dot is the
    // sandbox's own, or a word that a browser tries before it searches for it.
    let explained =
        name.as_ref().filter(|it| blocked::applies(shared, &decision) && it.as_str().contains('.'));
    let decoy = explained.and_then(|name| shared.names.borrow_mut().assign_refused(name));
    data = data.or(decoy.filter(|_| query.query_type == RecordType::A).map(Into::into));
    let code = match decision.reason {
        _ if decision.allowed || decoy.is_some() => ResponseCode::NoError,
        Reason::TooManyNames => ResponseCode::ServFail,
        _ => ResponseCode::NXDomain,
    };
    let mut event = Event::new(Kind::Lookup);
    event.host = name.map(Host::Name);
    event.record = Some(query.query_type.to_string());
    event.decision = Some(decision);
    match shared.record(event) {
        Ok(()) => (code, data),
        Err(_) => (ResponseCode::ServFail, None),
    }
}

fn decide(shared: &Shared, name: &HostName, record: RecordType) -> Decision {
    let text = name.as_str();
    if text.rsplit('.').next() == Some("localhost") {
        return Decision::allow(Reason::Localhost, None);
    }
    let decision = shared.rules().lookup(name);
    let reverse = text.ends_with(".in-addr.arpa") || text.ends_with(".ip6.arpa");
    let service = text.starts_with('_') && !record.is_ip_addr();
    if !decision.allowed && (reverse || service) {
        return Decision::refuse(Reason::NotAHost, None);
    }
    decision
}

fn host_name(query: &Query) -> Option<HostName> {
    // A label may hold any byte, and one with a dot in it must not pass for two.
    let plain = |byte: &u8| byte.is_ascii() && *byte != b'.';
    let labels: Vec<_> = query.name.iter().collect();
    if query.query_class != DNSClass::IN || !labels.iter().copied().flatten().all(plain) {
        return None;
    }
    str::from_utf8(&labels.join(&b'.')).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use hickory_proto::op::ResponseCode::{NXDomain, NoError, ServFail};
    use hickory_proto::rr::Name;
    use hickory_proto::rr::RecordType::{A, AAAA, HTTPS, PTR, SRV, TXT};
    use proptest::prelude::*;

    use super::*;
    use crate::testing::shared;

    /// A query for `name`, in which `^` stands for a dot inside a label.
    fn query(name: &str, record: RecordType) -> Vec<u8> {
        let labels = name.split('.').map(|label| label.replace('^', ".").into_bytes());
        let mut message = Message::query();
        message.add_query(Query::query(Name::from_labels(labels).unwrap(), record));
        message.to_vec().unwrap()
    }

    fn ask(shared: &Shared, name: &str, record: RecordType) -> (ResponseCode, Option<IpAddr>) {
        let query = query(name, record);
        let reply = answer(shared, &query).unwrap();
        // Clients match a reply by its number and by its question, letter case included.
        assert_eq!((&reply[..2], &reply[12..query.len()]), (&query[..2], &query[12..]));
        let reply = Message::from_vec(&reply).unwrap();
        (reply.metadata.response_code, reply.answers.first().map(|it| it.data.ip_addr().unwrap()))
    }

    #[test]
    fn queries_are_answered_from_the_rules() {
        let (shared, events) = shared("a.test *.w.test !no.w.test");
        for (name, record, code, address, reason) in [
            ("a.test", A, NoError, "198.18.32.0", Reason::AllowRule),
            ("x.w.test", A, NoError, "198.18.32.1", Reason::AllowRule),
            ("A.tEsT", A, NoError, "198.18.32.0", Reason::AllowRule),
            ("a.test", AAAA, NoError, "", Reason::AllowRule),
            ("a.test", TXT, NoError, "", Reason::AllowRule),
            ("a.test", HTTPS, NoError, "", Reason::AllowRule),
            ("app.localhost", A, NoError, "127.0.0.1", Reason::Localhost),
            ("b.test", A, NXDomain, "", Reason::NotAllowed),
            ("data.a.test", TXT, NXDomain, "", Reason::NotAllowed),
            ("no.w.test", A, NXDomain, "", Reason::DenyRule),
            ("a^test", A, NXDomain, "", Reason::NotAHost),
            ("\x1b[2J.w.test", A, NXDomain, "", Reason::NotAHost),
            ("0.32.18.198.in-addr.arpa", PTR, NXDomain, "", Reason::NotAHost),
            ("_ldap._tcp.a.test", SRV, NXDomain, "", Reason::NotAHost),
        ] {
            assert_eq!(ask(&shared, name, record), (code, address.parse().ok()), "{name}");
            let event = events.0.lock().unwrap().pop().unwrap();
            assert_eq!(event.decision.unwrap().reason, reason, "{name}");
        }
    }

    #[test]
    fn a_wildcard_yields_a_bounded_number_of_names() {
        let (shared, _) = shared("a.test *.w.test");
        let first = ask(&shared, "n0.w.test", A);
        for number in 1..limits::WILDCARD_NAMES {
            assert_eq!(ask(&shared, &format!("n{number}.w.test"), A).0, NoError);
        }
        assert_eq!(ask(&shared, "more.w.test", A), (ServFail, None));
        assert_eq!(ask(&shared, "n0.w.test", A), first);
        let (_, address) = ask(&shared, "a.test", A);
        assert_eq!(shared.names.borrow().host(address.unwrap()), Ok("a.test".parse().unwrap()));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_query_gets_a_small_valid_reply_or_none(
            changes in prop::collection::vec((0..26_usize, any::<u8>()), 0..4),
            length in 0..40_usize,
        ) {
            let mut message = query("x.w.test", A);
            changes.into_iter().for_each(|(at, byte)| message[at] = byte);
            message.truncate(length);
            if let Some(reply) = answer(&shared("*.w.test").0, &message) {
                prop_assert!(reply.len() <= 512 && Message::from_vec(&reply).is_ok());
            }
        }
    }
}
