//! How Chromium is started.

use std::io;
use std::path::Path;
use std::process::Command;

use bulkhead_plan::browser::DOWNLOADS;
use serde_json::json;

use super::Profile;
use crate::Identity;

/// Chromium reads the protocol from descriptor 3 and writes it to 4, so it opens no port.
const ON_PIPES: &str = r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >&2"#;

/// Chromium's sandbox has two layers, and `--no-sandbox` is the only way to go without the first,
/// its namespaces. A renderer that is not told of that flag still enters the second, its filter.
const CONFINE: &str = r#"#!/bin/sh
for word; do shift; [ "$word" = --no-sandbox ] || set -- "$@" "$word"; done
exec "$@"
"#;

const FLAGS: &str = "--headless --remote-debugging-pipe --no-sandbox --no-startup-window
    --no-first-run --no-default-browser-check --password-store=basic --mute-audio --hide-scrollbars
    --disable-background-timer-throttling --disable-backgrounding-occluded-windows
    --disable-renderer-backgrounding --disable-popup-blocking --disable-quic
    --disable-background-networking --disable-component-update --disable-sync --disable-breakpad
    --disable-domain-reliability --disable-default-apps --disable-extensions
    --disable-component-extensions-with-background-pages --disable-field-trial-config
    --disable-client-side-phishing-detection --allow-loopback-in-peer-connection";

/// These call home, or start a renderer for a toolbar that nobody sees.
const FEATURES_OFF: &str = "AutofillServerCommunication,NetworkTimeServiceQuerying,\
    OptimizationHints,OptimizationGuideModelExecution,MediaRouter,DialMediaRouteProvider,Translate,\
    AimEnabled,PreconnectToSearch,DnsOverHttpsUpgrade,HttpsUpgrades,InitialWebUI,\
    PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup";

/// Services that no flag switches off are sent to a port that Chromium itself refuses to dial.
const SERVICES: [&str; 5] = [
    "--component-updater=url-source",
    "--gaia-url",
    "--gcm-checkin-url",
    "--gcm-registration-url",
    "--gcm-mcs-endpoint",
];
const NOWHERE: &str = "https://localhost:9/";

pub(super) fn command(
    program: &Path,
    profile: &Profile,
    identity: &Identity,
) -> io::Result<Command> {
    let preferences = json!({
        "download": {"default_directory": DOWNLOADS, "prompt_for_download": false},
        "savefile": {"default_directory": DOWNLOADS},
        "alternate_error_pages": {"enabled": false},
        "credentials_enable_service": false,
        "profile": {"password_manager_leak_detection": false},
        "safebrowsing": {"enabled": false},
        "search": {"suggest_enabled": false},
        "browser": {"enable_spellchecking": false},
        "spellcheck": {"dictionaries": [], "dictionary": ""},
        "signin": {"allowed": false, "allowed_on_next_startup": false},
    });
    profile.write("data/Default/Preferences", preferences.to_string())?;
    let Identity { locale, width, height, .. } = identity;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", ON_PIPES]).arg(program).args(FLAGS.split_whitespace());
    command.args(SERVICES.map(|flag| format!("{flag}={NOWHERE}"))).args([
        format!("--disable-features={FEATURES_OFF}"),
        format!("--user-data-dir={}/data", profile.path.display()),
        format!("--renderer-cmd-prefix={}", profile.write("confine", CONFINE)?.display()),
        format!("--lang={locale}"),
        format!("--accept-lang={}", identity.languages()),
        format!("--screen-info={{{width}x{height}}}"),
        format!("--window-size={width},{height}"),
    ]);
    Ok(command)
}
