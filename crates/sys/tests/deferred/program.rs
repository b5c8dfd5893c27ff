//! Has a table of pointers in the open, and one behind each kind of gate. It prints a word from the
//! one that its argument names, and then how many KiB of its own file it has written to.

mod libc {
    use std::ffi::{c_int, c_long, c_void};
    pub const _SC_PAGESIZE: c_int = 30;
    pub const PROT_READ: c_int = 1;
    pub const PROT_WRITE: c_int = 2;
    pub const MADV_POPULATE_WRITE: c_int = 23;
    unsafe extern "C" {
        pub fn sysconf(name: c_int) -> c_long;
        pub fn mprotect(at: *mut c_void, length: usize, rights: c_int) -> c_int;
        pub fn madvise(at: *mut c_void, length: usize, advice: c_int) -> c_int;
    }
}

mod deferred {
    use super::libc;
    include!(env!("DEFERRED"));
}

use std::hint::black_box;

static OPEN: [&str; 100] = ["open"; 100];
static NEAR: [&str; 1 << 14] = ["near"; 1 << 14];
static FAR: [&str; 1 << 16] = ["far"; 1 << 16];

fn same(table: &[&'static str]) -> &'static str {
    assert!(table.iter().all(|word| *word == table[0]));
    table[0]
}

fn main() {
    let word = match std::env::args().nth(1).as_deref() {
        Some("near") => deferred::near_gate(|| same(black_box(&NEAR))),
        Some("far") => deferred::gate(|| {
            same(black_box(&NEAR));
            same(black_box(&FAR))
        }),
        Some("through") => deferred::near_gate(|| deferred::gate(|| same(black_box(&FAR)))),
        _ => same(black_box(&OPEN)),
    };
    let program = std::env::current_exe().unwrap();
    let (mut rights, mut written) = (None, [0; 2]);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        match (&fields[..], rights) {
            (["Anonymous:", size, _], Some(writable)) => written[usize::from(writable)] += size.parse::<u32>().unwrap(),
            ([range, mode, ..], _) if range.contains('-') => {
                rights = line.ends_with(program.to_str().unwrap()).then(|| mode.contains('w'));
            }
            _ => {}
        }
    }
    println!("{word} {} {}", written[0], written[1]);
}
