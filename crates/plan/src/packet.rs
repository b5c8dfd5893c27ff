//! The two kinds of raw packet that pass between a sandbox's kernel and what serves it.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};

use crate::endpoint::RESOLVER;
use crate::event::Kind;

const NFULNL_MSG_PACKET: u16 = 4 << 8;
const NFULA_PAYLOAD: u16 = 9;
/// `struct nlmsghdr` and `struct nfgenmsg`.
const HEADER_BYTES: usize = 20;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// Wraps an answer in IP and UDP headers. The kernel fills in the IP length and checksum, and a
/// UDP checksum of zero means none.
pub fn dns_answer(to: SocketAddrV4, answer: &[u8]) -> Vec<u8> {
    let udp_length = 8 + answer.len() as u16;
    let parts = [
        &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0][..],
        &RESOLVER.octets(),
        &to.ip().octets(),
        &53_u16.to_be_bytes(),
        &to.port().to_be_bytes(),
        &udp_length.to_be_bytes(),
        &[0, 0],
        answer,
    ];
    parts.concat()
}

/// What the kernel refused, from a message on [`Refusals`](crate::endpoint::Endpoint::Refusals).
pub fn refused(message: &[u8]) -> Option<(Kind, SocketAddr)> {
    payload(message).and_then(destination)
}

/// The packet in an nflog message.
fn payload(message: &[u8]) -> Option<&[u8]> {
    let number = |bytes: &[u8], at| Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    if number(message, 4)? != NFULNL_MSG_PACKET {
        return None;
    }
    let mut attributes = message.get(HEADER_BYTES..)?;
    loop {
        let length = usize::from(number(attributes, 0)?);
        let value = attributes.get(4..length)?;
        if number(attributes, 2)? == NFULA_PAYLOAD {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// Where a datagram or the first segment of a connection was going. Anything else is the kernel's
/// own talk, such as an ICMP error or a group report.
fn destination(packet: &[u8]) -> Option<(Kind, SocketAddr)> {
    let (protocol, address, transport) = match packet.first()? {
        first @ 0x45..=0x4f => {
            let address = IpAddr::from(*packet.get(16..)?.first_chunk::<4>()?);
            (*packet.get(9)?, address, packet.get(usize::from(first & 0xf) * 4..)?)
        }
        0x60..=0x6f => {
            let address = IpAddr::from(*packet.get(24..)?.first_chunk::<16>()?);
            (*packet.get(6)?, address, packet.get(40..)?)
        }
        _ => return None,
    };
    let port = u16::from_be_bytes(*transport.get(2..)?.first_chunk()?);
    let kind = match protocol {
        // SYN without ACK.
        TCP if transport.get(13)? & 0x12 == 0x02 => Kind::Connect,
        UDP => Kind::Datagram,
        _ => return None,
    };
    Some((kind, SocketAddr::new(address, port)))
}
