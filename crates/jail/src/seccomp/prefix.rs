//! Rules that some sandboxes have ahead of the table's. They only ever take away.

use bulkhead_sys::seccomp::Instruction;
use rustix::io::Errno;

use super::{ERRNO, IF_EQUAL, LOAD, NOTIFY, RETURN};

const AND: u16 = 0x54;
/// The table's filter begins by refusing other architectures, and that must still come first.
const ARCHITECTURE_CHECK: usize = 3;

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Notify,
    Fail(Errno),
}

/// An argument's number, a mask for its low 32 bits, and a value.
#[derive(Clone, Copy)]
pub(crate) enum Test {
    Is(u32, u32, u32),
    IsNot(u32, u32, u32),
}

#[derive(Default)]
pub(crate) struct Prefix(Vec<Instruction>);

impl Prefix {
    /// Gives `call` this outcome where all of `tests` hold, unless an earlier rule has taken it.
    pub fn add(&mut self, call: u32, tests: &[Test], outcome: Outcome) {
        let left = |done: usize| (3 * (tests.len() - done) + 1) as u8;
        self.0.extend([Instruction(LOAD, 0, 0, 0), Instruction(IF_EQUAL, 0, left(0), call)]);
        for (done, test) in (1..).zip(tests) {
            let (argument, mask, value, if_equal, if_not) = match *test {
                Test::Is(argument, mask, value) => (argument, mask, value, 0, left(done)),
                Test::IsNot(argument, mask, value) => (argument, mask, value, left(done), 0),
            };
            self.0.extend([
                Instruction(LOAD, 0, 0, 16 + 8 * argument),
                Instruction(AND, 0, 0, mask),
                Instruction(IF_EQUAL, if_equal, if_not, value),
            ]);
        }
        self.0.push(Instruction(
            RETURN,
            0,
            0,
            match outcome {
                Outcome::Notify => NOTIFY,
                Outcome::Fail(errno) => ERRNO | errno.raw_os_error() as u32,
            },
        ));
    }

    pub fn before(&self, filter: &[Instruction]) -> Vec<Instruction> {
        let (architecture, rest) = filter.split_at(ARCHITECTURE_CHECK);
        [architecture, &self.0, rest].concat()
    }
}
