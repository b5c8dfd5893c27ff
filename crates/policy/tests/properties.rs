//! What holds for any input, and the schema's agreement with the parser.

mod common;

use std::time::Duration;

use bulkhead_plan::host::{Host, HostRule};
use common::{plan, resolve};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

/// Every key in the schema, by its dotted path.
fn schema_keys() -> Vec<(String, Value)> {
    let schema: Value = serde_json::from_str(&bulkhead_policy::schema()).unwrap();
    let mut keys = Vec::new();
    for (name, entry) in schema["properties"].as_object().unwrap() {
        match entry["properties"].as_object() {
            Some(table) => {
                keys.extend(table.iter().map(|(k, v)| (format!("{name}.{k}"), v.clone())))
            }
            None => keys.push((name.clone(), entry.clone())),
        }
    }
    keys
}

#[test]
fn the_parser_takes_the_types_and_choices_of_the_schema() {
    for (path, entry) in schema_keys().into_iter().filter(|(path, _)| path != "version") {
        let item = entry.get("anyOf").map_or(&entry, |forms| &forms[1]);
        let takes = |kind: &str| item["type"].to_string().contains(kind);
        for (value, described) in [
            ("true", takes("boolean")),
            ("5", takes("number")),
            ("'x'", takes("string") || item["enum"].is_array()),
            ("{}", takes("object")),
            ("[]", entry["anyOf"].is_array() && entry["anyOf"][0]["minItems"].is_null()),
        ] {
            let file = format!("{path} = {value}");
            let parsed = bulkhead_policy::PolicyFile::parse("p", file.as_bytes());
            assert_eq!(parsed.is_ok(), described, "{file}");
        }
        for choice in item["enum"].as_array().into_iter().flatten() {
            assert!(resolve(format!("{path} = {choice}"), "").is_ok(), "{path} = {choice}");
        }
    }
}

#[test]
fn the_reference_has_every_key_flag_and_preset() {
    let reference = include_str!("../../../docs/policy.md");
    let keys = schema_keys().into_iter().map(|(path, _)| format!("`{path}`"));
    let flags = bulkhead_policy::Flag::all().map(|flag| format!("`--{}", flag.name));
    let presets = bulkhead_policy::Preset::ALL.iter().map(|preset| {
        format!("| `@{}` | {} |", preset.name, preset.rules.join(", ").replace('*', r"\*"))
    });
    for text in keys.chain(flags).chain(presets) {
        assert!(reference.contains(&text), "docs/policy.md lacks {text}");
    }
}

#[test]
fn the_example_in_the_reference_is_accepted() {
    let reference = include_str!("../../../docs/policy.md");
    let example = reference.split("```toml").nth(1).and_then(|rest| rest.split("```").next());
    assert_eq!(plan(example.unwrap(), "").limits.memory, Some(2 << 30));
}

fn printable(error: &bulkhead_policy::Error) -> bool {
    let text = error.to_string();
    text.lines().count() <= 2 && !text.contains(|c: char| c.is_control() && c != '\n')
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_read_or_refused_safely(edits in prop::collection::vec((0..100_usize, any::<u8>()), 1..4)) {
        let mut file = b"profile = 'dev'\n[limits]\nmemory = '1.5G'\n[files]\nhide = ['**/*.pem']\n\
                         mounts = ['~/a:/b:rw']\n[network]\nallow = ['@npm']".to_vec();
        edits.into_iter().for_each(|(at, byte)| file[at] = byte);
        if let Err(error) = resolve(file, "") {
            prop_assert!(printable(&error) && error.line().is_some(), "{error:?}");
        }
    }

    #[test]
    fn any_value_is_read_or_refused_safely(
        (path, _) in prop::sample::select(schema_keys()),
        value in r"[0-9a-cmsGé.:/*{}\[\]~$@=,\\ \n\x1b-]{0,12}",
    ) {
        match resolve(format!("{path} = {}", Value::from(value)), "workspace=/p/sub") {
            Ok(resolved) => prop_assert!(resolved.plan.mounts.iter().all(|m| m.target.is_absolute())),
            Err(error) => prop_assert!(printable(&error) && error.line() == Some(1), "{error:?}"),
        }
    }

    #[test]
    fn amounts_are_exact(mib in 4..1_u64 << 30, millicpus in 10..4_096_000_u32, ms in 1..1_u64 << 34) {
        let cpus = format!("{}.{:03}", millicpus / 1000, millicpus % 1000);
        let timeout = format!("{}m{}s{}ms", ms / 60_000, ms / 1000 % 60, ms % 1000);
        let file = format!("limits = {{ memory = '{mib}M', cpus = {cpus}, timeout = '{timeout}' }}");
        let limits = plan(file, "").limits;
        prop_assert_eq!((limits.memory, limits.millicpus), (Some(mib << 20), Some(millicpus)));
        prop_assert_eq!(limits.timeout, Some(Duration::from_millis(ms)));
    }

    #[test]
    fn an_allow_is_refused_only_when_it_opens_no_port(
        ranges in prop::collection::vec((1..12_u16, 0..6_u16), 2..6),
    ) {
        let rules: Vec<_> = ranges.iter().map(|(a, n)| format!("a.test:{a}-{}", a + n)).collect();
        let parsed: Vec<HostRule> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        let host: Host = "a.test".parse().unwrap();
        let open = (1..20).any(|port| {
            parsed[0].allows(&host, port) && !parsed[1..].iter().any(|deny| deny.denies(&host, port))
        });
        let flags = format!("allow={} deny={}", rules[0], rules[1..].join(","));
        prop_assert_eq!(resolve("", &flags).is_ok(), open);
    }
}
