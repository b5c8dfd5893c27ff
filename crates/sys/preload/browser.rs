//! A library to preload into a browser. It gives every process, and so every kind of worker, the
//! identity's core count and locale, which neither browser has a setting for.

#![no_std]

use core::ffi::{CStr, c_char, c_int, c_long};

const AT_FDCWD: c_int = -100;
const ENOENT: c_int = 2;
const X86: bool = cfg!(target_arch = "x86_64");
const FACCESSAT: c_long = if X86 { 269 } else { 48 };
const OPENAT: c_long = if X86 { 257 } else { 56 };
const SCHED_GETAFFINITY: c_long = if X86 { 204 } else { 123 };

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn __errno_location() -> *mut c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    fn atoi(text: *const c_char) -> c_int;
}

fn cores() -> Option<usize> {
    // SAFETY: `getenv` gives null or a C string.
    let count = unsafe { getenv(c"BULKHEAD_CORES".as_ptr()).as_ref().map(|text| atoi(text)) };
    count.filter(|count| *count > 0).map(|count| count as usize)
}

/// Where Firefox counts cores.
#[unsafe(no_mangle)]
pub extern "C" fn PR_GetNumberOfProcessors() -> c_int {
    cores().unwrap_or(1) as c_int
}

/// Where Chromium does.
///
/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sched_getaffinity(pid: c_int, size: usize, set: *mut u8) -> c_int {
    // SAFETY: the caller lends `size` bytes at `set`.
    let bytes = unsafe { core::slice::from_raw_parts_mut(set, size) };
    let count = cores();
    for (at, byte) in bytes.iter_mut().enumerate() {
        *byte = ((1_u16 << count.unwrap_or(0).saturating_sub(at * 8).min(8)) - 1) as u8;
    }
    // SAFETY: the kernel gets the caller's own arguments.
    count.map_or_else(
        || unsafe { syscall(SCHED_GETAFFINITY, pid, size, set).min(0) as c_int },
        |_| 0,
    )
}

/// Chromium takes only a locale that it has a translation for. Where `call` misses that of an
/// English one, it is tried again on the American.
///
/// # Safety
/// `path` is a C string, if `call` fails with `ENOENT`.
unsafe fn or_american(path: *const c_char, call: impl Fn(*const c_char) -> c_long) -> c_int {
    let result = call(path);
    // SAFETY: `errno` is this thread's.
    if result >= 0 || unsafe { *__errno_location() } != ENOENT {
        return result as c_int;
    }
    let mut copy = [0; 512];
    // SAFETY: the kernel has just read it.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes_with_nul();
    let Some(copy) = copy.get_mut(..path.len()) else { return -1 };
    copy.iter_mut().zip(path).for_each(|(to, from)| *to = *from);
    match copy {
        [start @ .., first, second, b'.', b'p', b'a', b'k', 0]
            if start.ends_with(b"/locales/en-") =>
        {
            (*first, *second) = (b'U', b'S');
            call(copy.as_ptr().cast()) as c_int
        }
        _ => -1,
    }
}

/// # Safety
/// As for libc's function of this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the kernel gets the caller's own arguments, or a C string of ours.
    unsafe { or_american(path, |path| syscall(FACCESSAT, AT_FDCWD, path, mode)) }
}

/// # Safety
/// As for libc's function of this name. Both architectures pass `mode` as they do a fixed argument.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_int) -> c_int {
    // SAFETY: the kernel gets the caller's own arguments, or a C string of ours.
    unsafe { or_american(path, |path| syscall(OPENAT, AT_FDCWD, path, flags, mode)) }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
