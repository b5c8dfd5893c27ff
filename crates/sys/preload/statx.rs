//! A library to preload under gVisor releases that refuse `AT_NO_AUTOMOUNT`, which `ls` and `stat`
//! always pass. gVisor has no automounts, so the flag means nothing there.

#![no_std]

use core::ffi::{c_int, c_long, c_uint, c_void};

const AT_NO_AUTOMOUNT: c_int = 0x800;
const STATX: c_long = if cfg!(target_arch = "x86_64") { 332 } else { 291 };

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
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

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
