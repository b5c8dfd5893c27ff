//! A library to preload under gVisor releases before 2023. They refuse `AT_NO_AUTOMOUNT`, which
//! `ls` and `stat` always pass, and their `read` and `write` do not wait for a host's socket.
//! Their terminals refuse `TCSAFLUSH`, with which password prompts turn the echo off.

#![no_std]

use core::ffi::{c_int, c_long, c_uint, c_void};

const AT_NO_AUTOMOUNT: c_int = 0x800;
const EAGAIN: c_int = 11;
const F_GETFL: c_int = 3;
const O_NONBLOCK: c_int = 0x800;
const TCSETS: c_long = 0x5402;
const TCSETSW: c_long = 0x5403;
const STATX: c_long = if cfg!(target_arch = "x86_64") { 332 } else { 291 };

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn __errno_location() -> *mut c_int;
    fn fcntl(fd: c_int, request: c_int, ...) -> c_int;
    fn ioctl(fd: c_int, request: c_long, ...) -> c_int;
    fn __read(fd: c_int, to: *mut c_void, count: usize) -> isize;
    fn __write(fd: c_int, from: *const c_void, count: usize) -> isize;
    fn recv(fd: c_int, to: *mut c_void, count: usize, flags: c_int) -> isize;
    fn send(fd: c_int, from: *const c_void, count: usize, flags: c_int) -> isize;
}

/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn statx(
    folder: c_int,
    path: *const c_void,
    flags: c_int,
    mask: c_uint,
    out: *mut c_void,
) -> c_int {
    // SAFETY: the kernel gets the caller's own arguments, less one flag.
    unsafe { syscall(STATX, folder, path, flags & !AT_NO_AUTOMOUNT, mask, out) as c_int }
}

/// Whether a call on `fd` that returned `result` has given up where it should have waited.
fn gave_up(fd: c_int, result: isize) -> bool {
    // SAFETY: `errno` is this thread's, and the request takes no argument.
    result < 0 && unsafe { *__errno_location() == EAGAIN && fcntl(fd, F_GETFL) & O_NONBLOCK == 0 }
}

/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn read(fd: c_int, to: *mut c_void, count: usize) -> isize {
    // SAFETY: both calls get the caller's own arguments.
    unsafe {
        let result = __read(fd, to, count);
        if gave_up(fd, result) { recv(fd, to, count, 0) } else { result }
    }
}

/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn write(fd: c_int, from: *const c_void, count: usize) -> isize {
    // SAFETY: both calls get the caller's own arguments.
    unsafe {
        let result = __write(fd, from, count);
        if gave_up(fd, result) { send(fd, from, count, 0) } else { result }
    }
}

/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tcsetattr(fd: c_int, when: c_int, modes: *const c_void) -> c_int {
    // SAFETY: the kernel reads its own `termios`, with which libc's begins.
    unsafe { ioctl(fd, if when == 0 { TCSETS } else { TCSETSW }, modes) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
