//! Turns the packets that the kernel refused for us into events.

use std::os::fd::BorrowedFd;

use bulkhead_plan::event::{Decision, Event, Kind, Reason};
use bulkhead_plan::packet;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::egress;
use crate::shared::Shared;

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
    let Some((kind, destination)) = packet::refused(&message[..length]) else {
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
