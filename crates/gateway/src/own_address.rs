//! Asks the kernel whether an address is this machine's. Services that are bound to every address
//! answer on a public one too, and a firewall in front of the machine would not see the gateway.

use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const NLMSG_ERROR: u16 = 2;
const RTM_GETROUTE: u16 = 26;
const NLM_F_REQUEST: u16 = 1;
const RTA_DST: u16 = 1;
const RTN_LOCAL: u8 = 2;

/// Whether the route to `address` ends on this machine. When in doubt, it does.
pub fn is_own(address: IpAddr) -> bool {
    ask(address).unwrap_or(true)
}

fn ask(address: IpAddr) -> Result<bool, Errno> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (AddressFamily::INET, address.octets().to_vec()),
        IpAddr::V6(address) => (AddressFamily::INET6, address.octets().to_vec()),
    };
    let size = octets.len() as u8;
    // `struct nlmsghdr`, `struct rtmsg`, and one attribute.
    let request = [
        &(32 + u32::from(size)).to_ne_bytes()[..],
        &RTM_GETROUTE.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, size * 8],
        &[0; 10],
        &(4 + u16::from(size)).to_ne_bytes(),
        &RTA_DST.to_ne_bytes(),
        &octets,
    ];
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 28];
    net::recv(&socket, &mut reply, RecvFlags::empty())?;
    if u16::from_ne_bytes([reply[4], reply[5]]) != NLMSG_ERROR {
        return Ok(reply[23] == RTN_LOCAL); // rtm_type
    }
    let code = i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]);
    // With no route at all, the dial fails by itself.
    let no_route = [Errno::NETUNREACH, Errno::HOSTUNREACH, Errno::OPNOTSUPP];
    Ok(!no_route.iter().any(|errno| -errno.raw_os_error() == code))
}

#[cfg(test)]
mod tests {
    use super::ask;

    /// This only reads the routing table. No packet is sent.
    #[test]
    fn tells_this_machine_from_another() {
        assert_eq!(ask([127, 0, 0, 1].into()), Ok(true));
        assert_eq!(ask([203, 0, 113, 77].into()), Ok(false));
        assert_eq!(ask([0x2001, 0xdb8, 0, 0, 0, 0, 0, 77].into()), Ok(false));
    }
}
