//! Turns the packets that the kernel refused for us into events.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::egress;
use crate::shared::Shared;

const NFULNL_MSG_PACKET: u16 = 4 << 8;
const NFULA_PAYLOAD: u16 = 9;
/// `struct nlmsghdr` and `struct nfgenmsg`.
const HEADER_BYTES: usize = 20;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// Records one waiting packet. The socket is set up to deliver one in each datagram.
pub fn serve_datagram(shared: &Shared, socket: BorrowedFd) -> Result<(), Errno> {
    let mut message = [0; 1024];
    let length = match net::recv(socket, &mut message, RecvFlags::empty()) {
        Err(Errno::NOBUFS) => {
            shared.note(Event::new(Kind::Lost));
            return Ok(());
        }
        other => other?.0,
    };
    let Some((kind, destination)) = payload(&message[..length]).and_then(destination) else {
        return Ok(());
    };
    let (host, verdict) = egress::judge(shared, destination);
    let mut event = Event::new(kind);
    event.host = Some(host);
    event.port = Some(destination.port());
    event.decision = Some(match verdict {
        _ if kind == Kind::Datagram => Decision::refuse(Reason::Udp, None),
        Err(decision) => decision,
        Ok(_) => Decision::refuse(Reason::NotAllowed, None),
    });
    shared.note(event);
    Ok(())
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
