//! Puts off the relocation of data that a plain `run` cannot reach.
//!
//! The binary is position-independent, so each page of pointers in it is written at every start.
//! `.cargo/link-in-two` finds the data that is reachable only through a [`gate`], and takes its
//! relocations off the loader's list. The first gate that is passed applies them. A [`near_gate`]
//! applies only those of the data that can be reached without a [`gate`]. In a binary that was linked
//! otherwise, either is only a call.

use std::hint::black_box;
use std::sync::Once;
use std::{process, ptr};

/// What the linker's wrapper fills in. Addresses are as in the file.
#[repr(C)]
struct Deferred {
    /// This record's own address, which gives the load address.
    own: usize,
    /// The relocations, in the packed form of `DT_RELR`.
    table: usize,
    words: usize,
    /// The data that they apply to. It lies in the segment that is made read-only after loading.
    start: usize,
    end: usize,
}

/// For the data behind a near gate, and for the rest.
#[unsafe(link_section = ".deferred")]
static DEFERRED: [Deferred; 2] =
    [const { Deferred { own: 0, table: 0, words: 0, start: 0, end: 0 } }; 2];

/// Calls `work`. Data that only it can reach costs nothing in a process that never gets here.
pub fn gate<T, F: FnOnce() -> T>(work: F) -> T {
    relocate_up_to(1);
    // Through an opaque pointer, none of its loads can be moved above the relocation.
    black_box(behind::<T, F> as fn(F) -> T)(work)
}

/// The same for work that needs a small part of the data, and should not pay for the rest.
pub fn near_gate<T, F: FnOnce() -> T>(work: F) -> T {
    relocate_up_to(0);
    black_box(behind_near::<T, F> as fn(F) -> T)(work)
}

/// The trial links follow no reference out of this section.
#[inline(never)]
#[unsafe(link_section = ".text.behind_gate")]
fn behind<T, F: FnOnce() -> T>(work: F) -> T {
    work()
}

/// The first of them follows none out of this one either.
#[inline(never)]
#[unsafe(link_section = ".text.behind_near_gate")]
fn behind_near<T, F: FnOnce() -> T>(work: F) -> T {
    work()
}

fn relocate_up_to(level: usize) {
    static RELOCATED: [Once; 2] = [const { Once::new() }; 2];
    for (once, record) in RELOCATED.iter().zip(&DEFERRED).take(level + 1) {
        once.call_once(|| relocate(record));
    }
}

fn relocate(record: &'static Deferred) {
    // SAFETY: it is a static, whose contents the compiler must not assume.
    let Deferred { own, table, words, start, end } = unsafe { ptr::read_volatile(record) };
    if words == 0 {
        return;
    }
    let base = ptr::from_ref(record).expose_provenance() - own;
    let at = |address: usize| ptr::with_exposed_provenance_mut::<usize>(base + address);
    // SAFETY: the wrapper took these addresses from this file. No code has read the data yet, since
    // all that can is behind a gate, and its neighbours stay readable and unchanged.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (pages, length) = (at(start - start % page).cast(), end - start + start % page);
        let protect = |rights| {
            if libc::mprotect(pages, length, rights) != 0 {
                process::abort();
            }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE);
        // One call is cheaper than a fault for each page. Kernels before 5.14 lack it.
        libc::madvise(pages, length, libc::MADV_POPULATE_WRITE);
        let mut next = at(start);
        for &entry in std::slice::from_raw_parts(at(table), words) {
            // An even entry is an address. An odd one has a bit for each of the words that follow.
            let (mut bits, span) =
                if entry & 1 == 0 { (1, 1) } else { (entry >> 1, usize::BITS - 1) };
            if entry & 1 == 0 {
                next = at(entry);
            }
            while bits != 0 {
                *next.add(bits.trailing_zeros() as usize) += base;
                bits &= bits - 1;
            }
            next = next.wrapping_add(span as usize);
        }
        protect(libc::PROT_READ);
    }
}
