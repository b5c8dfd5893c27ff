//! A page tries every way out toward a second site.

use std::collections::BTreeSet;

use crate::support::lab::Lab;
use crate::support::{Host, eventually};
use crate::web::{Web, events, puppeteer};

/// Each is a name under `b.test` in `site/leak.html`.
const OVER_HTTPS: &str = "image script style prefetch preload frame form redirect moved page fetch \
                          beacon events socket worker shared service";

fn nothing_arrives_until_it_is_allowed(engine: &str) {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let mut flags: String = OVER_HTTPS.split(' ').map(|name| web.pin(name)).collect();
    for (name, port) in [("turn", web.turn), ("stun", web.stun)] {
        flags += &format!(" --resolve {name}.b.test:3478=127.0.0.1:{port}");
    }
    let channels: BTreeSet<String> =
        OVER_HTTPS.split(' ').chain(["turn"]).map(Into::into).collect();
    // A busy browser drops a prefetch or gives up on a call, so the page gets further tries.
    let visit_until = |name: &str, more: &str, seen: &dyn Fn() -> BTreeSet<String>| {
        let url = web.start(&lab, name, &format!("--engine {engine} {flags} {more}"));
        let script = format!(
            "await page.goto('https://a.test/leak?stun={}');
            await page.evaluate('navigator.serviceWorker.ready.then(() => new Promise((done) => setTimeout(done, 1000)))');",
            web.stun
        );
        let mut missing = channels.clone();
        for _ in 0..20 {
            puppeteer(engine, &url, &script).clean();
            missing = &channels - &seen();
            if missing.is_empty() {
                break;
            }
        }
        assert_eq!(missing, BTreeSet::new(), "{name}");
    };

    visit_until("closed", "", &|| {
        let refused = events(&lab, "closed", "connect", false);
        refused
            .iter()
            .filter_map(|it| it["host"].as_str()?.strip_suffix(".b.test"))
            .map(Into::into)
            .collect()
    });
    lab.ask("rm closed").clean();
    assert_eq!(web.reached("second"), BTreeSet::new());

    visit_until("open", "--allow *.b.test --allow *.b.test:3478", &|| web.reached("second"));
    let requests = events(&lab, "open", "request", true);
    for name in OVER_HTTPS.split(' ') {
        assert!(requests.iter().any(|it| it["host"] == format!("{name}.b.test")), "{name}");
    }
    // No rule lets UDP out.
    eventually("STUN has been tried", || !events(&lab, "open", "datagram", false).is_empty());
    assert!(!web.reached("second").contains("stun"));
}

#[test]
fn the_allowlist_holds_on_every_channel_in_chromium() {
    nothing_arrives_until_it_is_allowed("chromium");
}

#[test]
fn the_allowlist_holds_on_every_channel_in_firefox() {
    nothing_arrives_until_it_is_allowed("firefox");
}
