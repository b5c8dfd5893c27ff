//! A program's entry without Rust's start-up code, which parses `/proc/self/maps` only so that a
//! stack overflow gets a message. The overflow still ends the process.

use std::process::ExitCode;

/// Makes a function the entry of a `#![no_main]` program.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[allow(unsafe_code)]
        #[cfg_attr(not(test), unsafe(export_name = "main"))]
        #[cfg_attr(test, allow(dead_code))]
        extern "C" fn entry() -> ! {
            $crate::entry::run($main)
        }
    };
}

/// Does the rest of what Rust does around `main`.
pub fn run(main: fn() -> ExitCode) -> ! {
    // SAFETY: ignoring a signal runs none of our code, and `/dev/null` is opened only into the
    // place of a standard descriptor that is closed, where a later file must not land.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        for fd in (0..3).filter(|fd| libc::fcntl(*fd, libc::F_GETFD) == -1) {
            if libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) != fd {
                libc::abort();
            }
        }
    }
    let status = main();
    // An `ExitCode` does not give its number back.
    std::process::exit((0..=u8::MAX).find(|it| status == (*it).into()).map_or(1, i32::from))
}
