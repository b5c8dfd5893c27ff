//! Host names and rules: what parses, how it is normalised, and what it covers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bulkhead_plan::host::{Host, HostName, HostRule};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn rule(text: &str) -> HostRule {
    text.parse().unwrap()
}

#[test]
fn rules_have_one_normal_form() {
    for (written, normal) in [
        ("Example.COM.", "example.com"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("XN--BCHER-KVA.example", "xn--bcher-kva.example"),
        ("ｅｘａｍｐｌｅ。com", "example.com"),
        ("faß.example", "xn--fa-hia.example"),
        ("_srv.example.com", "_srv.example.com"),
        ("1password.com", "1password.com"),
        ("*.Bücher.example:443", "*.xn--bcher-kva.example:443"),
        ("a.test:80-80", "a.test:80"),
        ("a.test:1-65535", "a.test:*"),
        ("192.0.2.1/32", "192.0.2.1"),
        ("192.0.2.77/24:22", "192.0.2.0/24:22"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("2001:DB8::80", "[2001:db8::80]"),
        ("[2001:db8::1]:443", "[2001:db8::1]:443"),
        ("2001:db8::/32", "[2001:db8::/32]"),
        ("[2001:db8::/32]:*", "[2001:db8::/32]:*"),
    ] {
        assert_eq!(rule(written).to_string(), normal);
        assert_eq!(rule(normal), rule(written));
    }
}

#[test]
fn malformed_rules_are_refused() {
    let names =
        ". a..test .a.test a.test.. a@b.test a%2eb.test xn--.test a.test/path https://a.test";
    let wildcards = "* *. *a.test a.*.test *.*.test **.test *.192.0.2.1 ＊.a.test";
    let ports = "a.test: :80 a.test:0 a.test:65536 a.test:90-80 a.test:80- a.test:http a.test:+80";
    // Resolvers disagree on what these mean.
    let numbers = "2130706433 0x7f000001 0x7f.1 0X7F.0X1 127.1 0177.0.0.1 127.0.0.1. 256.0.0.1 \
                   １２７.0.0.1 010.0.0.0/8 10.0.0.0/33 ::ffff:10.0.0.0/104 fe80::1%eth0 [a.test]";
    let odd = ["", " ", "a b.test", "a.test\n", "a\0.test"];
    for text in [names, wildcards, ports, numbers].iter().flat_map(|s| s.split(' ')).chain(odd) {
        assert!(text.parse::<HostRule>().is_err(), "{text:?} was accepted");
    }
}

#[test]
fn names_keep_to_the_lengths_of_dns() {
    let label = "a".repeat(63);
    let longest = format!("{label}.{label}.{label}.{}", &label[..61]);
    assert!(longest.parse::<HostName>().is_ok());
    assert!(format!("{longest}a").parse::<HostName>().is_err());
    assert!(format!("{label}a.test").parse::<HostName>().is_err());
}

#[test]
fn rules_cover_their_hosts_and_ports() {
    for (text, host, port, allows, denies) in [
        ("a.test", "A.test.", 443, true, true),
        ("a.test", "a.test", 80, true, true),
        ("a.test", "a.test", 22, false, true),
        ("a.test", "www.a.test", 443, false, false),
        ("a.test:22", "a.test", 443, false, false),
        ("a.test:80-90", "a.test", 90, true, true),
        ("a.test:80-90", "a.test", 91, false, false),
        ("*.a.test", "x.y.a.test", 443, true, true),
        ("*.a.test", "a.test", 443, false, false),
        ("*.a.test", "xa.test", 443, false, false),
        ("*.a.test", "x.a.test.b.test", 443, false, false),
        ("192.0.2.0/24", "::ffff:192.0.2.9", 443, true, true),
        ("192.0.2.0/24", "192.0.3.0", 443, false, false),
        ("0.0.0.0/0", "a.test", 443, false, false),
    ] {
        let (rule, host) = (rule(text), host.parse::<Host>().unwrap());
        let found = (rule.allows(&host, port), rule.denies(&host, port));
        assert_eq!(found, (allows, denies), "{text} on {host}:{port}");
    }
}

#[test]
fn deserialising_checks_the_text() {
    assert_eq!(serde_json::from_str::<HostRule>(r#""A.test:22""#).unwrap(), rule("a.test:22"));
    assert!(serde_json::from_str::<HostName>(r#""127.1""#).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1024,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_parses_survives_display(
        text in r"(\*\.|\[)?([a-cA-Cüß0-9x_-]{1,4}[.:。]{1,2}){0,3}[a-c0-9]{1,3}(/[0-9]{1,2})?\]?(:[0-9*-]{1,5})?",
    ) {
        match text.parse::<HostRule>() {
            Ok(parsed) => prop_assert_eq!(rule(&parsed.to_string()), parsed),
            Err(error) => prop_assert!(error.to_string().starts_with('`')),
        }
    }

    #[test]
    fn errors_are_safe_to_print(text in any::<Vec<char>>()) {
        if let Err(error) = text.iter().collect::<String>().parse::<HostRule>() {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }

    #[test]
    fn a_range_covers_the_address_it_was_made_from(
        v4: u32, v6: u128, prefix in 0..=32_u8, port in 1..=u16::MAX,
    ) {
        for address in [IpAddr::from(Ipv4Addr::from(v4)), Ipv6Addr::from(v6 | 1 << 125).into()] {
            let range = rule(&format!("[{address}/{prefix}]:{port}"));
            prop_assert!(range.allows(&Host::Address(address), port));
            prop_assert_eq!(rule(&range.to_string()), range);
        }
    }

    #[test]
    fn a_number_is_never_a_name(number: u32) {
        let (high, low) = (number >> 24, number & 0xff_ffff);
        for text in [format!("{number}"), format!("{number:#x}"), format!("0{high:o}.{low:#X}")] {
            prop_assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }
}
