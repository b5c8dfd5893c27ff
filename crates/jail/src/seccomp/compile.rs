//! Compiles the table to classic BPF. The build script runs this, so a start pays nothing for it.
//!
//! The program checks the architecture, then finds the call's number by binary search over runs
//! of numbers that share an outcome.

use std::collections::BTreeMap;

use super::table::{ENOSYS, Refusal, Rule, Switch, TABLE, Test};

/// Opcode, jump if true, jump if false, operand.
pub type Instruction = (u16, u8, u8, u32);

pub const LOAD: u16 = 0x20;
pub const AND: u16 = 0x54;
pub const JUMP: u16 = 0x05;
pub const IF_EQUAL: u16 = 0x15;
pub const IF_AT_LEAST: u16 = 0x35;
pub const IF_ANY_BIT: u16 = 0x45;
pub const RETURN: u16 = 0x06;

pub const ALLOW: u32 = 0x7fff_0000;
pub const NOTIFY: u32 = 0x7fc0_0000;
pub const ERRNO: u32 = 0x0005_0000;

/// The combinations of switches, in the order of the compiled filters.
pub const VARIANTS: [&[Switch]; 4] =
    [&[], &[Switch::Tracing], &[Switch::RootCaller], &[Switch::Tracing, Switch::RootCaller]];

/// A supported architecture. Both are little-endian.
#[derive(Clone, Copy, Debug)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub fn audit_number(self) -> u32 {
        match self {
            Self::X86_64 => 0xc000_003e,
            Self::Aarch64 => 0xc000_00b7,
        }
    }

    pub fn number_of(self, call: &str) -> Option<u32> {
        let number = match self {
            Self::X86_64 => call.parse::<syscalls::x86_64::Sysno>().ok()?.id(),
            Self::Aarch64 => call.parse::<syscalls::aarch64::Sysno>().ok()?.id(),
        };
        number.try_into().ok()
    }
}

/// The filter for one architecture and set of switches. A call through another ABI, which has
/// another architecture or a number beyond the table, gets `ENOSYS`.
pub fn compile(arch: Arch, switches: &[Switch]) -> Vec<Instruction> {
    let unknown = vec![fail(ENOSYS)];
    let mut outcomes = BTreeMap::new();
    for group in TABLE {
        for number in group.calls.split_whitespace().filter_map(|call| arch.number_of(call)) {
            let earlier = outcomes.insert(number, outcome(group.rule, switches));
            assert!(earlier.is_none(), "call {number} has two rules");
        }
    }
    let end = outcomes.keys().last().map_or(0, |last| last + 1);
    let mut runs: Vec<_> = (0..=end).map(|n| (n, outcomes.get(&n).unwrap_or(&unknown))).collect();
    runs.dedup_by_key(|(_, outcome)| *outcome);

    let header = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, arch.audit_number()), fail(ENOSYS)];
    [&header[..], &[(LOAD, 0, 0, 0)], &search(&runs)].concat()
}

fn search(runs: &[(u32, &Vec<Instruction>)]) -> Vec<Instruction> {
    if let [(_, outcome)] = runs {
        return outcome.to_vec();
    }
    let (low, high) = runs.split_at(runs.len() / 2);
    let below = search(low);
    let branch = match u8::try_from(below.len()) {
        Ok(skip) => vec![(IF_AT_LEAST, skip, 0, high[0].0)],
        Err(_) => vec![(IF_AT_LEAST, 0, 1, high[0].0), (JUMP, 0, 0, below.len() as u32)],
    };
    [branch, below, search(high)].concat()
}

fn outcome(rule: Rule, switches: &[Switch]) -> Vec<Instruction> {
    let allow = (RETURN, 0, 0, ALLOW);
    match rule {
        Rule::Allow => vec![allow],
        Rule::Refuse(errno) => vec![fail(errno)],
        Rule::Explain => vec![(RETURN, 0, 0, NOTIFY)],
        Rule::Unless(refusals) => refusals.iter().flat_map(refusal).chain([allow]).collect(),
        Rule::If(switch, on, _) if switches.contains(&switch) => outcome(*on, switches),
        Rule::If(_, _, off) => outcome(*off, switches),
    }
}

/// Fails the call if every test holds, and otherwise falls through its end.
fn refusal(Refusal(errno, tests): &Refusal) -> Vec<Instruction> {
    let load = |argument: u32| (LOAD, 0, 0, 16 + 8 * argument);
    let short = |distance: usize| u8::try_from(distance).expect("a refusal fits a short jump");
    tests.iter().rev().fold(vec![fail(*errno)], |rest, test| {
        let mut code = Vec::new();
        match *test {
            Test::AnyBit(argument, bits) => {
                code.extend([load(argument), (IF_ANY_BIT, 0, short(rest.len()), bits)]);
            }
            Test::In(argument, values) => {
                code.push(load(argument));
                for (left, value) in (0..values.len()).rev().zip(values) {
                    let miss = if left == 0 { rest.len() } else { 0 };
                    code.push((IF_EQUAL, short(left), short(miss), *value));
                }
            }
            Test::NotIn(argument, mask, values) => {
                code.extend([load(argument), (AND, 0, 0, mask)]);
                for (left, value) in (0..values.len()).rev().zip(values) {
                    code.push((IF_EQUAL, short(left + rest.len()), 0, *value));
                }
            }
        }
        [code, rest].concat()
    })
}

fn fail(errno: u16) -> Instruction {
    (RETURN, 0, 0, ERRNO | u32::from(errno))
}
