//! No wish gets a plan beyond its ceiling.

#[allow(dead_code, reason = "each test binary uses its own part")]
mod common;

use bulkhead_plan::host::Host;
use bulkhead_plan::{Plan, Tier, Tool};
use bulkhead_policy::ceiling::{Wish, grant, is_within, meet};
use bulkhead_policy::host_rules;
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

const RULES: &[&str] = &[
    "a.test",
    "a.test:22",
    "a.test:*",
    "*.test",
    "*.b.test:443",
    "x.b.test",
    "10.0.0.0/8:*",
    "10.0.0.1",
    "127.0.0.1:5432",
    "127.0.0.0/8:*",
];
const HOSTS: [&str; 6] = ["a.test", "b.test", "x.b.test", "10.0.0.1", "10.9.9.9", "127.0.0.1"];
const TIERS: &[Tier] = &[Tier::Process, Tier::Wasm, Tier::Native, Tier::Gvisor, Tier::Microvm];

fn ceilings() -> impl Strategy<Value = Plan> {
    let others = &[
        "memory=1G",
        "cpus=none",
        "tier=gvisor",
        "gpu-device=0",
        "tool=bash",
        "tool=subagents",
        "deny=no.test",
        "secret=KEY@a.test",
        "host-port=6379",
    ][..];
    (subsequence(RULES, 0..4), subsequence(others, 0..6)).prop_map(|(rules, others)| {
        let flags = rules
            .iter()
            .map(|it| format!("allow={it}"))
            .chain(others.iter().map(|it| it.to_string()));
        common::plan("", &flags.collect::<Vec<_>>().join(" "))
    })
}

fn wishes() -> impl Strategy<Value = Wish> {
    let names = |all: &'static [&'static str]| {
        of(subsequence(all, 0..3)
            .prop_map(|it| it.into_iter().map(String::from).collect::<Vec<_>>()))
    };
    let limits = (of(1_u64..1 << 31), of(1_u32..400), of(1_u32..400));
    let lists = (names(RULES), names(&["KEY", "OTHER"]), names(&["0", "1", "all"]));
    (of(select(TIERS)), limits, lists, of(subsequence(&Tool::ALL, 0..3))).prop_map(
        |(tier, limits, (allow, secrets, gpu), tools)| {
            let mut wish = Wish::default();
            (wish.tier, wish.secrets, wish.gpu) = (tier, secrets, gpu);
            (wish.memory, wish.millicpus, wish.pids) = limits;
            wish.allow =
                allow.map(|all| all.iter().flat_map(|it| host_rules(it).unwrap()).collect());
            wish.tools = tools.map(FromIterator::from_iter);
            wish
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2048,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_plan_stays_within_both_its_ceiling_and_its_wish(ceiling in ceilings(), wish in wishes()) {
        let plan = meet(&ceiling, &wish);
        prop_assert!(is_within(&plan, &ceiling));
        prop_assert!(grant(&ceiling, &wish).ok().is_none_or(|granted| granted == plan));
        prop_assert!(wish.memory.is_none() || plan.limits.memory <= wish.memory);
        prop_assert!(wish.tools.iter().all(|it| Tool::ALL.iter().all(|tool| plan.offers(*tool) <= it.contains(tool))));
        // Destinations are tried one by one, so that this does not rest on how rules are compared.
        for (host, port) in HOSTS.iter().flat_map(|host| [22, 80, 443, 5432].map(|port| (host, port))) {
            let host: Host = host.parse().unwrap();
            let allows = |rules: &Vec<_>| rules.iter().any(|it: &bulkhead_plan::host::HostRule| it.allows(&host, port));
            let both = allows(&ceiling.network.allow) && wish.allow.as_ref().is_none_or(allows);
            prop_assert!(allows(&plan.network.allow) <= both, "{host}:{port}");
        }
        let listeners = bulkhead_plan::endpoint::host_listeners;
        prop_assert!(listeners(&plan.network).is_subset(&listeners(&ceiling.network)));
    }

    #[test]
    fn an_empty_wish_gets_the_ceiling(ceiling in ceilings()) {
        prop_assert_eq!(grant(&ceiling, &Wish::default()), Ok(ceiling));
    }
}

#[test]
fn each_further_grant_puts_a_plan_outside() {
    let ceiling = common::plan("", "allow=a.test");
    for more in [
        "allow=b.test",
        "allow=a.test:22",
        "memory=1G",
        "cpus=none",
        "pids=999",
        "disk=9G",
        "gpu-device=0",
        "tool=subagents",
        "secret=KEY@a.test",
        "mount=/etc/hosts",
        "volume=cache:/cache",
        "host-port=80",
        "publish=8000",
        "tier=process",
    ] {
        assert!(!is_within(&common::plan("", &format!("allow=a.test {more}")), &ceiling), "{more}");
    }
}
