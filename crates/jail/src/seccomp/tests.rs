//! Runs the compiled filters of both architectures in a small interpreter.

use super::compile::*;
use super::table::{ENOSYS, EPERM, Rule, Switch, TABLE};

const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];
const REFUSED: u32 = ERRNO | EPERM as u32;
const ABSENT: u32 = ERRNO | ENOSYS as u32;

fn interpret(program: &[Instruction], arch: u32, number: u32, arguments: &[u64]) -> u32 {
    let mut words = vec![number, arch, 0, 0];
    words.extend(arguments.iter().flat_map(|value| [*value as u32, (value >> 32) as u32]));
    words.resize(16, 0);
    let (mut at, mut held) = (0, 0);
    loop {
        let (opcode, yes, no, operand) = program[at];
        let branch = |taken| usize::from(if taken { yes } else { no });
        at += 1;
        match opcode {
            LOAD => held = words[operand as usize / 4],
            AND => held &= operand,
            JUMP => at += operand as usize,
            IF_EQUAL => at += branch(held == operand),
            IF_AT_LEAST => at += branch(held >= operand),
            IF_ANY_BIT => at += branch(held & operand != 0),
            RETURN => return operand,
            _ => panic!("unknown opcode {opcode:#x}"),
        }
    }
}

#[track_caller]
fn expect(switches: &[Switch], call: &str, arguments: &[u64], outcome: u32) {
    for arch in ARCHES {
        let number = arch.number_of(call).unwrap();
        let got = interpret(&compile(arch, switches), arch.audit_number(), number, arguments);
        assert_eq!(got, outcome, "{call}{arguments:?} on {arch:?}");
    }
}

#[test]
fn every_name_is_a_real_call() {
    for call in TABLE.iter().flat_map(|group| group.calls.split_whitespace()) {
        assert!(ARCHES.iter().any(|arch| arch.number_of(call).is_some()), "{call}");
    }
}

#[test]
fn every_number_gets_its_rule_and_the_rest_are_absent() {
    for arch in ARCHES {
        let program = compile(arch, &[]);
        for number in 0..1024 {
            let names =
                |calls: &str| calls.split_whitespace().any(|c| arch.number_of(c) == Some(number));
            let expected = match TABLE.iter().find(|group| names(group.calls)).map(|g| g.rule) {
                None => ABSENT,
                Some(Rule::Allow) => ALLOW,
                Some(Rule::Refuse(errno)) => ERRNO | u32::from(errno),
                Some(_) => continue,
            };
            assert_eq!(interpret(&program, arch.audit_number(), number, &[]), expected, "{number}");
        }
    }
}

#[test]
fn other_abis_are_absent() {
    const I386: u32 = 0x4000_0003;
    const ARM: u32 = 0x4000_0028;
    const X32_BIT: u32 = 0x4000_0000;
    for arch in ARCHES {
        let program = compile(arch, &[]);
        for number in 0..1024 {
            assert_eq!(interpret(&program, I386, number, &[]), ABSENT);
            assert_eq!(interpret(&program, ARM, number, &[]), ABSENT);
            assert_eq!(interpret(&program, arch.audit_number(), X32_BIT | number, &[]), ABSENT);
        }
    }
}

#[test]
fn arguments_are_checked_whatever_their_high_bits() {
    expect(&[], "clone", &[0x11], ALLOW);
    for namespace in [17, 25, 26, 27, 28, 29, 30] {
        expect(&[], "clone", &[1 << namespace | 0x11], REFUSED);
    }
    expect(&[], "ioctl", &[0, 0x5401], ALLOW);
    expect(&[], "ioctl", &[0, 1 << 32 | 0x5412], REFUSED);
    for (family, kind, protocol) in [(1, 5, 0), (2, 0x80801, 6), (10, 2, 17), (16, 3, 0)] {
        expect(&[], "socket", &[family, kind, protocol], ALLOW);
    }
    for (family, kind) in [(17, 3), (38, 5), (40, 1), (2, 3), (2, 10), (1 << 32 | 40, 1)] {
        expect(&[], "socket", &[family, kind, 0], REFUSED);
    }
    for (family, protocol) in [(16, 12), (2, 132), (10, 262)] {
        expect(&[], "socket", &[family, 1, protocol], ERRNO | 93);
    }
}

#[test]
fn switches_change_only_their_own_calls() {
    let (tracing, root) = (&[Switch::Tracing][..], &[Switch::RootCaller][..]);
    expect(root, "ptrace", &[], NOTIFY);
    expect(tracing, "ptrace", &[], ALLOW);
    expect(&[], "personality", &[0x4_0000], REFUSED);
    expect(tracing, "personality", &[0x4_0000], ALLOW);
    expect(tracing, "personality", &[0xffff_ffff], ALLOW);
    expect(tracing, "personality", &[0x40_0000], REFUSED);
    expect(tracing, "fchmodat", &[0, 0, 0o4755], ALLOW);
    expect(root, "fchmodat", &[0, 0, 0o4755], REFUSED);
    expect(root, "fchmodat", &[0, 0, 0o1777], ALLOW);
    expect(root, "openat", &[0, 0, 0o101, 0o2755], REFUSED);
    expect(root, "openat", &[0, 0, 0, 0o2755], ALLOW);
}

#[test]
fn the_built_in_filters_are_the_compiled_ones() {
    let arch = if cfg!(target_arch = "x86_64") { Arch::X86_64 } else { Arch::Aarch64 };
    for switches in VARIANTS {
        let on = |switch| switches.contains(&switch);
        let built = super::filter(on(Switch::Tracing), on(Switch::RootCaller));
        let built: Vec<_> = built.iter().map(|i| (i.0, i.1, i.2, i.3)).collect();
        assert_eq!(built, compile(arch, switches));
    }
}

/// A monitor may get a listener of its own, which could let through any call that ours would hold.
#[test]
fn a_monitors_filter_leaves_no_call_to_a_listener() {
    let arch = if cfg!(target_arch = "x86_64") { Arch::X86_64 } else { Arch::Aarch64 };
    let hands_over = |filter: &[bulkhead_sys::seccomp::Instruction]| {
        let program: Vec<_> = filter.iter().map(|i| (i.0, i.1, i.2, i.3)).collect();
        (0..1024).any(|call| interpret(&program, arch.audit_number(), call, &[]) == super::NOTIFY)
    };
    for root_caller in [false, true] {
        let filter = super::filter(false, root_caller);
        assert!(hands_over(filter) && !hands_over(&super::nesting(filter)));
    }
}
