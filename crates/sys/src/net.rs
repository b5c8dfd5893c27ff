//! Socket options that rustix lacks.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Lets a socket take packets that were addressed elsewhere, and answer from those addresses.
pub fn set_transparent(socket: impl AsFd, ipv6: bool) -> io::Result<()> {
    let (level, name) = match ipv6 {
        false => (libc::SOL_IP, libc::IP_TRANSPARENT),
        true => (libc::SOL_IPV6, libc::IPV6_TRANSPARENT),
    };
    let on: libc::c_int = 1;
    let size = size_of_val(&on) as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads `size` bytes at the pointer during the call, and `on` is that big.
    match unsafe { libc::setsockopt(socket, level, name, (&raw const on).cast(), size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
