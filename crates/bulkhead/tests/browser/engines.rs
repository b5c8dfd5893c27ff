//! How a browser is found, and what Camoufox is told.

use serde_json::{Value, json};

use crate::support::lab::Lab;
use crate::support::{Host, Ran};
use crate::web::Web;

#[test]
fn a_browser_is_found_by_a_setting_and_a_missing_one_gets_the_install_command() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    for (engine, fix) in [
        ("chromium", "apt install chromium"),
        ("firefox", "apt install firefox-esr"),
        ("camoufox", "camoufox fetch"),
    ] {
        for words in ["text a.test", "start --name none"] {
            let mut command =
                host.bulkhead(&format!("browser {words} --cpus none --engine {engine}"));
            Ran::of(command.env("PATH", host.path("../bin"))).refused(fix);
        }
    }
    lab.ask("browser text --cpus none --browser-path nothing a.test").refused("is not a program");
    host.write("../opt/broken", "#!/bin/sh\nprintf 'no libnss3\\033[2J\\n' >&2; exit 3");
    lab.ask("browser start --cpus none --name broken --browser-path ../opt/broken")
        .refused("no libnss3\\u{1b}[2J");
    assert_eq!(lab.stored("sandboxes"), 0);

    // The files beside it are not the browser's, so they stay out.
    host.write(
        "../opt/mine",
        "#!/bin/sh\n[ ! -e \"${0%/*}/broken\" ] && exec /usr/bin/chromium \"$@\"",
    );
    host.write("own.toml", "[browser]\npath = '../opt/mine'");
    assert_eq!(web.text(&lab, "--policy own.toml", "/missing").clean(), "no such page");
}

#[test]
fn a_link_that_a_sandbox_could_have_planted_shows_no_file_of_the_hosts() {
    let host = Host::new();
    let private = host.write("../private/tool", "#!/bin/sh\necho private >&2; exit 1");
    for folder in [".venv/bin", "../links", "../through"] {
        host.folder(folder);
    }
    host.link(".venv/bin/chromium", &private);
    host.link("../links/chromium", &private);
    host.link("../through/chromium", "../project/.venv/bin/chromium");
    let start = |path: &str, flags: &str| {
        let mut command = host.bulkhead(&format!("browser text --cpus none {flags} a.test"));
        Ran::of(command.env("PATH", host.path(path)))
    };
    start("../links", "").refused("\n  private");
    start("../links", "--mount ../links:rw").refused("is not on the PATH");
    start(".venv/bin", "").refused("is not on the PATH");
    start("../through", "--workspace .").refused("is not on the PATH");
    start("../bin", "--workspace . --browser-path .venv/bin/chromium").refused("is not a program");
}

/// Camoufox itself cannot be had here. This stands in for it, and shows what it was given.
#[test]
fn camoufox_gets_the_identity_if_that_fits_its_schema() {
    let host = Host::new();
    let lab = Lab(&host);
    host.write("../fox/camoufox-bin", "#!/bin/sh\necho \"$CAMOU_CONFIG_1\" >&2; exit 1");
    let start = || {
        lab.ask("browser text --cpus none --engine camoufox --browser-path ../fox/camoufox-bin --name ada a.test")
    };
    start().refused("properties.json is missing");

    let (identity, mut config) =
        (lab.json("browser identity ada"), lab.json("browser identity ada --camoufox"));
    for (key, part) in [
        ("timezone", "time_zone"),
        ("screen.width", "width"),
        ("navigator.hardwareConcurrency", "cores"),
        ("navigator.language", "locale"),
    ] {
        assert_eq!(config[key], identity[part]);
    }
    config["certificatePaths"] = json!(["/etc/firefox/policies/bulkhead-0.pem"]);
    let install = |config: &Value| {
        let kind = |it: &Value| {
            if it.is_string() {
                "str"
            } else if it.is_array() {
                "array"
            } else {
                "uint"
            }
        };
        let all = config.as_object().unwrap().iter();
        let schema: Value =
            all.map(|(key, it)| json!({"property": key, "type": kind(it)})).collect();
        host.write("../fox/properties.json", schema.to_string());
    };
    // A release that lacks a seed goes without it.
    config.as_object_mut().unwrap().remove("canvas:seed").unwrap();
    install(&config);
    start().refused(&config.to_string());
    config["timezone"] = 1.into();
    install(&config);
    start().refused("does not take `timezone`");
}
