//! What the gateway reads on connections that it does not inspect.

use std::sync::LazyLock;

use bulkhead_gateway::fuzzing;
use bulkhead_plan::Network;
use bulkhead_plan::host::Host;
use bulkhead_plan::request::{Action, RequestRule};
use hickory_proto::op::Message;
use hickory_proto::rr::RData;
use httparse::EMPTY_HEADER;

use crate::{find, step, texts};

pub static HOST: LazyLock<Host> = LazyLock::new(|| "a.test".parse().unwrap());

/// A query. Only an allowed name gets an address, and that is never a real one.
pub fn dns(input: &[u8]) -> Option<()> {
    static NETWORK: LazyLock<Network> = LazyLock::new(|| {
        let mut network = Network::default();
        network.allow = ["a.test", "*.b.test:1-900"].map(|it| it.parse().unwrap()).into();
        network.deny.push("no.b.test".parse().unwrap());
        network
    });
    let bytes = fuzzing::dns(&NETWORK, input)?;
    assert!(bytes.len() <= 512 && bytes[..2] == input[..2] && bytes[2] & 0x80 != 0);
    let reply = Message::from_vec(&bytes).expect("a client can read the reply");
    for answer in &reply.answers {
        let labels: Vec<_> = answer.name.iter().map(<[u8]>::to_ascii_lowercase).collect();
        match (&labels.iter().map(Vec::as_slice).collect::<Vec<_>>()[..], &answer.data) {
            ([.., b"localhost"], RData::A(address)) => assert!(address.is_loopback()),
            ([.., b"localhost"], RData::AAAA(address)) => assert!(address.is_loopback()),
            ([b"no", b"b", b"test"], _) => panic!("a denied name has an address"),
            ([b"a", b"test"] | [_, .., b"b", b"test"], RData::A(address)) => {
                assert!(matches!(address.octets(), [198, 18 | 19, ..]));
            }
            _ => panic!("{answer} is not allowed"),
        }
    }
    reply.answers.first().map(drop)
}

/// TLS records. However they are cut, they name one host, and the one that a server would read.
pub fn hello(input: &[u8]) -> Option<()> {
    let (whole, cut) = (fuzzing::hello(input, usize::MAX), fuzzing::hello(input, step(input)));
    let name = whole?;
    assert_eq!(cut.as_ref(), Some(&name));
    let written = server_name(input).expect("the hello has a server name");
    name.map(|name| assert_eq!(Ok(name), str::from_utf8(&written).unwrap().parse()))
}

/// A second reading of a hello, by RFC 8446 and RFC 6066. It is empty if there is no name.
fn server_name(mut records: &[u8]) -> Option<Vec<u8>> {
    fn take<'a>(from: &mut &'a [u8], skip: usize, width: usize) -> Option<&'a [u8]> {
        let head = from.split_off(..skip + width)?;
        from.split_off(..head[skip..].iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    }
    let handshake: Vec<_> = std::iter::from_fn(|| take(&mut records, 3, 2)).collect();
    let handshake = handshake.concat();
    let hello = &mut take(&mut &handshake[..], 1, 3)?;
    take(hello, 34, 1).and(take(hello, 0, 2)).and(take(hello, 0, 1))?;
    let mut extensions = take(hello, 0, 2).unwrap_or_default();
    while !extensions.is_empty() {
        let (is_name, mut data) = (extensions.starts_with(&[0, 0]), take(&mut extensions, 2, 2)?);
        if is_name {
            return Some(take(&mut take(&mut data, 0, 2)?, 1, 2).unwrap_or_default().into());
        }
    }
    Some(Vec::new())
}

/// Plain HTTP, as a request, a proxy's request and a response. What goes out is one request for the
/// host that was dialled, however it was cut, and passes again unchanged.
pub fn http(input: &[u8]) -> Option<()> {
    let response = fuzzing::response(input).map(|end| {
        assert_eq!(fuzzing::response(&input[..end]), Some(end));
    });
    let opening = fuzzing::opening(input).map(|(host, port, head)| {
        assert!(port != 0 && host.to_string().parse() == Ok(host));
        let ends_once = |head: Vec<u8>| find(&head, "\r\n\r\n") == Some(head.len() - 4);
        assert!(head.is_none_or(ends_once));
    });
    let sent = fuzzing::request(&HOST, input, input.len());
    assert_eq!(sent, fuzzing::request(&HOST, input, step(input)));
    let request = sent.map(|sent| {
        assert_eq!(request_length(&sent), sent.len());
        assert_eq!(fuzzing::request(&HOST, &sent, sent.len()), Some(sent));
    });
    request.or(response).or(opening)
}

/// A second reading of a request's framing and its host.
fn request_length(bytes: &[u8]) -> usize {
    let mut headers = [EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    let mut at = request.parse(bytes).unwrap().unwrap();
    let all = |name: &str| -> Vec<_> {
        let found = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
        found.map(|it| str::from_utf8(it.value).unwrap().to_ascii_lowercase()).collect()
    };
    let [host] = &all("host")[..] else { panic!("there is not one host") };
    assert_eq!(host.trim_end_matches(":80").trim_end_matches('.'), "a.test");
    match (&all("content-length")[..], &all("transfer-encoding")[..]) {
        ([], []) => at,
        ([length], []) => at + length.parse::<usize>().unwrap(),
        ([], [coding]) if coding == "chunked" => loop {
            let line = &bytes[at..at + find(&bytes[at..], "\r\n").unwrap()];
            let digits = str::from_utf8(line.split(|byte| *byte == b';').next().unwrap());
            match usize::from_str_radix(digits.unwrap(), 16).unwrap() {
                0 => break at + find(&bytes[at..], "\r\n\r\n").unwrap() + 4,
                size => at += line.len() + size + 4,
            }
        },
        framing => panic!("{framing:?} can be read in two ways"),
    }
}

/// A glob and a path. Deny wins, and nothing passes that a server would take for `/admin` or under it.
pub fn request_paths(input: &[u8]) -> Option<()> {
    let [glob, path] = texts(input)?[..] else { return None };
    (glob.starts_with('/') && path.starts_with('/')).then_some(())?;
    let rule = |action, glob: &str| {
        let mut rule = RequestRule::new("a.test".parse().unwrap());
        (rule.action, rule.paths) = (action, vec![glob.into()]);
        rule
    };
    let (allow, deny) = (rule(Action::Allow, glob), rule(Action::Deny, glob));
    assert!(!fuzzing::passes(&[&allow, &deny], "GET", path));
    if fuzzing::passes(&[&rule(Action::Deny, "/admin/**")], "GET", path) {
        let once = decode(path.as_bytes());
        for reading in [path.into(), decode(&once), once] {
            assert_ne!(first_folder(&reading).as_deref(), Some(&b"admin"[..]));
        }
    }
    fuzzing::passes(&[&allow], "GET", path).then_some(())
}

fn decode(mut rest: &[u8]) -> Vec<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let next = || {
        let escaped = match rest {
            [b'%', high, low, ..] => digit(high).zip(digit(low)),
            _ => None,
        };
        let first = rest.split_off(..if escaped.is_some() { 3 } else { 1 })?[0];
        Some(escaped.map_or(first, |(high, low)| (high * 16 + low) as u8))
    };
    std::iter::from_fn(next).collect()
}

/// As a lenient server resolves a path.
fn first_folder(path: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    for segment in path.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|byte| *byte == b';').next()? {
            b"" | b"." => {}
            b".." => _ = kept.pop(),
            name => kept.push(name),
        }
    }
    kept.first().map(|name| name.to_ascii_lowercase())
}
