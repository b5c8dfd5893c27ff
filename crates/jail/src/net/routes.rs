//! Brings `lo` up and routes everything to it. Numbers are from `linux/rtnetlink.h`.

use std::io;

use bulkhead_plan::endpoint::OWN_ADDRESS;
use rustix::io::Errno;

use super::netlink::{self, NLM_F_CREATE, Request};

/// `lo` has this index in every namespace.
const LOOPBACK: u32 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IFF_UP: u32 = 1;
const RTM_SETLINK: u16 = 19;
const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;
const IFA_LOCAL: u16 = 2;
const RTA_OIF: u16 = 4;
const RTA_PREFSRC: u16 = 7;
const RTPROT_BOOT: u8 = 3;
const RTN_LOCAL: u8 = 2;
const RT_SCOPE_UNIVERSE: u8 = 0;
const RT_SCOPE_HOST: u8 = 254;
const RT_TABLE_DEFAULT: u8 = 253;
const RT_TABLE_LOCAL: u8 = 255;

/// Sets up `lo`, with a route to every IPv4 address if those are steered.
pub fn install(steer_ipv4: bool) -> io::Result<()> {
    let socket = netlink::open(None)?;
    let mut request = Request::default();

    // `struct ifinfomsg`: family and type, index, flags, and which flags to change.
    let link = [0, LOOPBACK, IFF_UP, IFF_UP].map(u32::to_ne_bytes);
    request.message(RTM_SETLINK, 0, link.as_flattened(), |_| {});

    // `struct ifaddrmsg`: family, prefix length, flags, scope, index.
    let address = [[AF_INET, 32, 0, RT_SCOPE_UNIVERSE], LOOPBACK.to_ne_bytes()];
    request.message(RTM_NEWADDR, NLM_F_CREATE, address.as_flattened(), |message| {
        message.bytes(IFA_LOCAL, &OWN_ADDRESS.octets());
    });

    if steer_ipv4 {
        // Lookups reach the `default` table last. `ip route` does not show it, and `bind` does
        // not consult it, so foreign addresses still cannot be bound.
        route_everything(&mut request, AF_INET, RT_TABLE_DEFAULT);
    }
    request.send(&socket)
}

/// Adds a route to every IPv6 address.
pub fn steer_ipv6() -> io::Result<()> {
    let mut request = Request::default();
    // IPv6 has no `default` table, and its `bind` ignores routes.
    route_everything(&mut request, AF_INET6, RT_TABLE_LOCAL);
    match request.send(&netlink::open(None)?) {
        // New namespaces start with IPv6 switched off on this host.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => Ok(()),
        other => other,
    }
}

fn route_everything(request: &mut Request, family: u8, table: u8) {
    // `struct rtmsg`: family, two prefix lengths, TOS, table, origin, scope, type, flags.
    let route = [family, 0, 0, 0, table, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0, 0, 0, 0];
    request.message(RTM_NEWROUTE, NLM_F_CREATE, &route, |message| {
        message.bytes(RTA_OIF, &LOOPBACK.to_ne_bytes());
        if family == AF_INET {
            message.bytes(RTA_PREFSRC, &OWN_ADDRESS.octets());
        }
    });
}
