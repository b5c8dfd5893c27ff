//! Starts the X server and the window manager, and lasts as long as the server.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use x11rb::protocol::xproto::{AtomEnum, ConnectionExt as _, PropMode};
use x11rb::wrapper::ConnectionExt as _;

use super::{Outcome, display};
use crate::desktop::{DISPLAY, NUMBER, SOCKETS};

const SERVER: &str = "Xvfb";
const MANAGER: &str = "jwm";
const SETTINGS: &str = "/run/bulkhead-desktop.xml";
/// xterm's own font is too small for a model to read, and has only Latin-1.
const RESOURCES: &[u8] = b"XTerm*faceName: Monospace\nXTerm*faceSize: 11\n";
/// What the taskbar offers, where it is installed. Chromium's own sandbox needs namespaces.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("Terminal", "xterm", " -e bash"),
    ("Chromium", "chromium", " --no-sandbox --test-type --no-first-run"),
    ("Firefox", "firefox-esr", ""),
    ("Firefox", "firefox", ""),
];

pub fn check() -> Outcome<()> {
    match [SERVER, MANAGER].into_iter().find(|program| !is_installed(program)) {
        Some(missing) => Err(format!(
            "the desktop needs {missing}: run `apt-get install xvfb jwm xterm fonts-dejavu-core` \
             on the host, or in the image if the sandbox has one"
        )
        .into()),
        None => Ok(()),
    }
}

/// Returns how the server has ended.
pub fn keep(size: &str) -> Outcome<String> {
    // A second session waits here, and takes over if the first ends.
    let mut settings = File::options().create(true).append(true).open(SETTINGS)?;
    settings.lock()?;
    settings.set_len(0)?;
    settings.write_all(manager_settings().as_bytes())?;
    // `/tmp` outlasts the processes, and the process id in this file may be another's by now.
    _ = fs::remove_file(format!("/tmp/.X{NUMBER}-lock"));
    _ = fs::create_dir(SOCKETS);

    let mut server = Command::new(SERVER)
        .args([DISPLAY, "-screen", "0", &format!("{size}x24"), "-dpi", "96"])
        .args(["-nolisten", "tcp", "-noreset", "-s", "0"])
        .spawn()?;
    let (connection, root) = loop {
        match (display::connect(), server.try_wait()?) {
            (_, Some(status)) => return Ok(format!("{SERVER}: {status}")),
            (Ok(connected), _) => break connected,
            _ => sleep(Duration::from_millis(20)),
        }
    };
    let (name, kind) = (AtomEnum::RESOURCE_MANAGER, AtomEnum::STRING);
    connection.change_property8(PropMode::REPLACE, root, name, kind, RESOURCES)?;
    connection.get_input_focus()?.reply()?;
    drop(connection);
    // The window manager ends with the server. If it ends alone, no window would get the keys.
    loop {
        Command::new(MANAGER).args(["-f", SETTINGS]).status()?;
        sleep(Duration::from_millis(200));
        if let Some(status) = server.try_wait()? {
            return Ok(format!("{SERVER}: {status}"));
        }
    }
}

fn manager_settings() -> String {
    let mut installed = Vec::from_iter(PROGRAMS.iter().filter(|(_, it, _)| is_installed(it)));
    installed.dedup_by_key(|(label, ..)| *label);
    let buttons = installed.iter().map(|(label, program, options)| {
        format!("<TrayButton label=\"{label}\">exec:{program}{options}</TrayButton><Spacer width=\"16\"/>")
    });
    include_str!("../../../drivers/desktop.xml")
        .replace("<Programs/>", &buttons.collect::<String>())
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}
