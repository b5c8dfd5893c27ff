//! `browser text`, `screenshot` and `learn`.

use std::fs;

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Ran};
use crate::web::{ENGINES, Web, events};

#[test]
fn a_clean_visit_gives_safe_text_logs_each_request_and_is_denied_nothing() {
    let web = Web::new();
    each_lab(|lab| {
        for engine in ENGINES {
            // The browsers start most of their background work within seconds of the first page.
            let wait = if lab.user.is_none() { "12s" } else { "0" };
            let ran = web.text(
                lab,
                &format!("--engine {engine} --name {engine} --wait {wait}"),
                "/hello",
            );
            assert_eq!(ran.ok(), "Hello\n\nfrom a script é \\u{1b}[2J \u{fffd}");
            assert_eq!(ran.stderr, "bulkhead: a dialog said: a dialog\n");
            assert_eq!(events(lab, engine, "", false), [(); 0].map(|()| serde_json::Value::Null));
            assert!(events(lab, engine, "lookup", true).iter().any(|it| it["host"] == "a.test"));
            assert!(events(lab, engine, "request", true).iter().any(|it| it["path"] == "/hello"));
        }
    });
}

#[test]
fn a_blocked_page_says_what_was_blocked_and_learn_finds_the_rule() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let moved = "/redirect?to=https://moved.b.test/";
    for engine in ENGINES {
        let ran = web.text(&lab, &format!("--engine {engine} {}", web.pin("moved")), moved);
        assert!(ran.stdout.starts_with("Bulkhead blocked moved.b.test"), "{ran:?}");
        ran.fails("--allow moved.b.test");
        assert_eq!((ran.code, web.reached("second").len()), (1, 0));
    }

    let learnt =
        lab.ask(&format!("browser learn {} {} a.test{moved}", web.known(), web.pin("moved")));
    assert!(learnt.ok().is_empty() && learnt.stderr.contains("with 2 hosts"), "{learnt:?}");
    let policy = host.read("bulkhead.toml");
    assert!(
        policy.contains("profile = \"browser\"") && policy.contains("\"moved.b.test"),
        "{policy}"
    );
    let again = lab.ask(&format!("browser text --cpus none --policy bulkhead.toml a.test{moved}"));
    assert_eq!(again.clean(), "far");
}

#[test]
fn requests_are_logged_on_any_port_and_a_server_is_always_verified() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let other = format!("--allow a.test:8443 --resolve a.test:8443=127.0.0.1:{}", web.first);
    web.text(&lab, &format!("{other} --name port"), ":8443/form").clean();
    assert!(events(&lab, "port", "request", true).iter().any(|it| it["port"] == 8443));

    let untrusted = lab.ask(&format!("browser text --cpus none {other} a.test:8443/app"));
    untrusted.fails("cannot load https://a.test:8443/app");
    assert_eq!((untrusted.code, web.reached("first").contains("/app")), (1, false));
}

#[test]
fn a_screenshot_is_a_png_of_the_window_or_the_page() {
    let (web, host) = (Web::new(), Host::new());
    let width = Lab(&host).json("browser identity ada")["width"].as_u64().unwrap() as u32;
    for (engine, flag) in [("chromium", ""), ("firefox", "--full-page")] {
        let flags = format!("{} --engine {engine} --name ada {flag}", web.flags());
        Ran::of(
            &mut host.bulkhead(&format!("browser screenshot {flags} --out a.png a.test/hello")),
        )
        .ok();
        let png = fs::read(host.path("a.png")).unwrap();
        let side = |at: usize| u32::from_be_bytes(*png[at..].first_chunk().unwrap());
        assert!(
            png.starts_with(b"\x89PNG") && (width - 20..=width).contains(&side(16)),
            "{}",
            side(16)
        );
        assert_eq!(side(20) >= 3000, !flag.is_empty(), "{}", side(20));
    }
}

#[test]
fn what_is_no_page_gets_a_clear_error() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    lab.ask("browser text file:///etc/passwd").refused("is not a web address");
    lab.ask("browser text --tier process a.test").refused("cannot run on the process tier");
    lab.ask("browser screenshot --out no/such.png a.test").refused("cannot write the screenshot");
    lab.ask("browser start").refused("--name");
    for engine in ENGINES {
        web.text(&lab, &format!("--engine {engine}"), "/file?name=a.zip&size=9")
            .fails("is a download");
    }
    let late = web.text(&lab, "--timeout 2s --report report.json", "/hold?id=never");
    assert_eq!(late.code, 124, "{late:?}");
    assert!(host.read("report.json").contains("\"timeout\""));
}
