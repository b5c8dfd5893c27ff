//! What a site can see of an agent's machine.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::Host;
use crate::support::lab::Lab;
use crate::web::{ENGINES, Web};

const FILE: &str = "../state/browser/identity.json";

fn stored(version: u32) -> String {
    json!({"version": version, "secret": "07".repeat(32)}).to_string()
}

#[test]
fn an_agent_is_the_same_everywhere_and_unlike_another() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    host.write(FILE, stored(1));
    let agents = ["ada", "max"].map(|name| (name, lab.json(&format!("browser identity {name}"))));
    for part in ["locale", "time_zone", "width", "cores", "fonts"] {
        assert_ne!(agents[0].1[part], agents[1].1[part]);
    }
    let fonts = |identity: &Value| {
        serde_json::from_value::<Vec<String>>(identity["fonts"].clone()).unwrap()
    };
    let mut probed = [fonts(&agents[0].1), fonts(&agents[1].1)].concat();
    // The host has this one, and no agent shows it.
    probed.push("DejaVu Math TeX Gyre".into());

    for (engine, flag) in ENGINES.into_iter().zip(["--name", "--identity"]) {
        for (name, identity) in &agents {
            let path = format!("/identity?fonts={}", probed.join(","));
            let ran = web.text(&lab, &format!("--engine {engine} {flag} {name}"), &path);
            let each = json!({
                "header": identity["locale"],
                "language": identity["locale"],
                "locale": identity["locale"],
                "time_zone": identity["time_zone"],
                "cores": identity["cores"],
                "fonts": probed.iter().filter(|it| fonts(identity).contains(it)).collect::<Vec<_>>(),
            });
            let expected = json!({
                "screen": [identity["width"], identity["height"]], "fits": true,
                "page": each, "worker": each, "shared": each, "service": each,
            });
            assert_eq!(serde_json::from_str::<Value>(ran.clean()).unwrap(), expected, "{engine}");
        }
    }
}

#[test]
fn the_secret_is_private_lasts_and_has_a_version() {
    let (host, other) = (Host::new(), Host::new());
    let ada = |host: &Host| Lab(host).json("browser identity ada");
    assert_eq!(ada(&host), ada(&host));
    assert_ne!(ada(&host), ada(&other));
    assert_eq!(host.path(FILE).metadata().unwrap().permissions().mode() & 0o777, 0o600);

    host.write(FILE, format!("\u{feff}{}\r\n", stored(1)));
    let pinned = json!({
        "locale": "en-AU", "time_zone": "Australia/Perth", "width": 1920, "height": 1200,
        "cores": 12, "seed": 753229579,
        "fonts": ["FreeSans", "Lato", "Oxygen", "Bitstream Charter", "FreeSerif", "Linux Libertine O",
                  "Droid Sans Mono", "Inconsolata", "JetBrains Mono", "Source Code Pro"],
    });
    assert_eq!(ada(&host), pinned);
    for (text, problem) in [(&*stored(2), "of a newer Bulkhead"), ("{", "damaged")] {
        host.write(FILE, text);
        Lab(&host).ask("browser text --cpus none a.test").refused(problem);
        assert_eq!(host.read(FILE), text);
    }
}
