//! The jail's system call table as an OCI seccomp profile.
//!
//! A profile cannot say "allowed unless", and its rules must not overlap. So the arguments that a
//! call may have are cut into *cubes*, each fixing some bits of some arguments.

use bulkhead_jail::seccomp::table::{Refusal, Rule, Switch, TABLE, Test};
use serde_json::{Value, json};

use crate::tree::render;

const EPERM: u16 = 1;
const ENOSYS: u16 = 38;
/// A refusal that takes more rules than this is left to the default, `ENOSYS`.
const FEW: usize = 8;

/// For each argument, a mask and the value under it.
#[derive(Clone, Copy, Default)]
struct Cube([(u32, u32); 6]);

pub(crate) fn text(tracing: bool) -> String {
    render::spread(&profile(tracing).into(), true, "  ").join("\n") + "\n"
}

pub(crate) fn profile(tracing: bool) -> Value {
    let (mut plain, mut conditional) = (std::collections::BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for group in TABLE {
        let names: Vec<_> = group.calls.split_whitespace().collect();
        match settled(group.rule, tracing) {
            Rule::Allow => plain.entry(None).or_default().extend(names),
            Rule::Refuse(errno) => plain.entry(Some(errno)).or_default().extend(names),
            Rule::Explain | Rule::If(..) => plain.entry(Some(EPERM)).or_default().extend(names),
            Rule::Unless(refusals) => conditional
                .extend(partition(refusals).iter().map(|(errno, cube)| rule(&names, *errno, cube))),
        }
    }
    // runc refuses a rule that repeats the default.
    plain.remove(&Some(ENOSYS));
    let rules: Vec<_> = plain
        .iter()
        .map(|(errno, names)| rule(names, *errno, &Cube::default()))
        .chain(conditional)
        .collect();
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": ENOSYS, "syscalls": rules})
}

/// In a container, files belong to its own user, as they do when an ordinary user starts a jail.
fn settled(rule: Rule, tracing: bool) -> Rule {
    match rule {
        Rule::If(switch, on, off) => {
            settled(if switch == Switch::Tracing && tracing { *on } else { *off }, tracing)
        }
        rule => rule,
    }
}

fn rule(names: &[&str], errno: Option<u16>, cube: &Cube) -> Value {
    let mut rule = match errno {
        None => json!({"names": names, "action": "SCMP_ACT_ALLOW"}),
        Some(errno) => json!({"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": errno}),
    };
    let fixed = cube.0.iter().enumerate().filter(|(_, (mask, _))| *mask != 0);
    let conditions: Vec<_> = fixed.map(|(index, (mask, value))| json!({"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value})).collect();
    if !conditions.is_empty() {
        rule["args"] = conditions.into();
    }
    rule
}

/// Cubes that do not overlap, each with its error or none.
fn partition(refusals: &[Refusal]) -> Vec<(Option<u16>, Cube)> {
    let (mut open, mut outcomes) = (vec![Cube::default()], Vec::new());
    for Refusal(errno, tests) in refusals {
        let mut refused = std::mem::take(&mut open);
        for test in *tests {
            let (holding, failing) = split(refused, test);
            open.extend(failing);
            refused = holding;
        }
        if refused.len() <= FEW && *errno != ENOSYS {
            outcomes.extend(refused.into_iter().map(|cube| (Some(*errno), cube)));
        }
    }
    open.into_iter().map(|cube| (None, cube)).chain(outcomes).collect()
}

/// The parts of `cubes` where the test holds, and those where it fails.
fn split(mut outside: Vec<Cube>, test: &Test) -> (Vec<Cube>, Vec<Cube>) {
    let (argument, mask, values) = match *test {
        Test::In(argument, values) => (argument, u32::MAX, values),
        Test::NotIn(argument, mask, values) => (argument, mask, values),
        Test::AnyBit(argument, bits) => (argument, bits, &[0][..]),
    };
    let mut inside = Vec::new();
    for value in values {
        for cube in std::mem::take(&mut outside) {
            inside.extend(cube.carve(argument as usize, mask, *value, &mut outside));
        }
    }
    if matches!(test, Test::In(..)) { (inside, outside) } else { (outside, inside) }
}

impl Cube {
    /// The part in which the argument has `value` under `mask`. The other parts go to `rest`.
    fn carve(
        mut self,
        argument: usize,
        mask: u32,
        value: u32,
        rest: &mut Vec<Self>,
    ) -> Option<Self> {
        let (fixed, own) = self.0[argument];
        if (own ^ value) & fixed & mask != 0 {
            rest.push(self);
            return None;
        }
        for bit in (0..32).rev().map(|shift| 1 << shift).filter(|bit| mask & !fixed & bit != 0) {
            let (fixed, own) = self.0[argument];
            self.0[argument] = (fixed | bit, own | !value & bit);
            rest.push(self);
            self.0[argument] = (fixed | bit, own | value & bit);
        }
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn is_refused(refusals: &[Refusal], arguments: [u32; 3]) -> bool {
        let holds = |test: &Test| match *test {
            Test::In(index, values) => values.contains(&arguments[index as usize]),
            Test::NotIn(index, mask, values) => {
                !values.contains(&(arguments[index as usize] & mask))
            }
            Test::AnyBit(index, bits) => arguments[index as usize] & bits != 0,
        };
        refusals.iter().any(|Refusal(_, tests)| tests.iter().all(holds))
    }

    fn argument() -> impl Strategy<Value = u32> {
        prop_oneof![4 => 0..20_u32, 1 => 0x5410..0x5430_u32, 1 => (0..32).prop_map(|bit| 1_u32 << bit), 1 => any::<u32>()]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_cubes_allow_what_the_table_allows(arguments in [argument(), argument(), argument()], tracing: bool) {
            for group in TABLE {
                let Rule::Unless(refusals) = settled(group.rule, tracing) else { continue };
                let has = |cube: &Cube| cube.0.iter().zip(arguments).all(|((mask, value), own)| own & mask == *value);
                let matching: Vec<_> = partition(refusals).into_iter().filter(|(_, cube)| has(cube)).map(|own| own.0).collect();
                prop_assert!(matching.len() <= 1);
                prop_assert_eq!(matching == [None], !is_refused(refusals, arguments), "{}", group.calls);
            }
        }
    }
}
