//! What an agent needs of the kernel inside gVisor or a virtual machine.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use rustix::io::Result;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::UnshareFlags;

use crate::check;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// Makes our next child pid 1 of a new PID namespace.
pub fn unshare_pids() -> Result<()> {
    // SAFETY: only unsharing the descriptor table can break an invariant of Rust's.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }
}

/// Moves into a new user namespace.
pub fn unshare_user() -> Result<()> {
    // SAFETY: only unsharing the descriptor table can break an invariant of Rust's.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }
}

/// Moves into a new mount namespace.
pub fn unshare_mounts() -> Result<()> {
    // SAFETY: only unsharing the descriptor table can break an invariant of Rust's.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
}

/// Makes all random numbers from now on depend on `seed`. `device` is `/dev/urandom`.
pub fn reseed(device: impl AsFd, seed: [u8; 32]) -> Result<()> {
    /// `struct rand_pool_info`: bits, bytes, and the bytes.
    #[repr(C)]
    struct Entropy(libc::c_int, libc::c_int, [u8; 32]);

    let (device, entropy) = (device.as_fd().as_raw_fd(), Entropy(256, 32, seed));
    // SAFETY: the first request reads the record, as long as it says it is. The second reads nothing.
    unsafe {
        check(libc::ioctl(device, RNDADDENTROPY, &raw const entropy))?;
        check(libc::ioctl(device, RNDRESEEDCRNG, 0)).map(drop)
    }
}

/// Connects to a vsock port of the host's.
pub fn dial_host(port: u32) -> Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: the address is plain integers, and the kernel reads it at the size given.
    unsafe {
        let mut address: libc::sockaddr_vm = std::mem::zeroed();
        address.svm_family = libc::AF_VSOCK as libc::sa_family_t;
        (address.svm_cid, address.svm_port) = (libc::VMADDR_CID_HOST, port);
        let size = size_of_val(&address) as libc::socklen_t;
        check(libc::connect(socket.as_raw_fd(), (&raw const address).cast(), size))?;
    }
    Ok(socket)
}

/// The time and the processor's cycle counter, at one moment. Only x86-64 has the counter.
pub fn cycles() -> (Instant, u64) {
    let read = || {
        let before = Instant::now();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        #[cfg(not(target_arch = "x86_64"))]
        let count = 0;
        (before.elapsed(), before, count)
    };
    // The thread may be preempted between the two readings, but hardly three times.
    let (_, time, count) = read().min(read()).min(read());
    (time, count)
}
