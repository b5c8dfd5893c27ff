//! `bulkhead login`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_plan::host::HostName;
use bulkhead_vault::{Cookie, Import, Vault};
use clap::{Args, Subcommand};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde_json::{Value, json};

use super::{Action, secret};
use crate::error::Error;
use crate::output::{print_json, say};
use crate::show::word;
use crate::table::{print_table, roughly, unix};

/// Store, list and remove the cookies with which sandboxes are logged in to a site
#[derive(Args)]
pub struct Login {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Store the cookies in a cookies.txt, a Playwright storage state or a Cookie header
    Import {
        /// The name that `--login` takes. An earlier login of that name is replaced
        name: String,
        /// The file (default: stdin)
        file: Option<PathBuf>,
        /// Take only the cookies of this host and the names under it. A header needs it
        #[arg(long, value_name = "HOST", value_delimiter = ',')]
        site: Vec<HostName>,
    },
    /// List the logins, or the cookies of one. No value is shown
    Ls {
        /// The login
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a login. It stops working, also in running sandboxes
    Rm {
        /// The login
        name: String,
    },
}

impl Action for Login {
    fn run(self) -> Result<ExitCode, Error> {
        let vault = secret::vault()?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        match self.verb {
            Verb::Import { name, file, site } => import(&vault, &name, file.as_deref(), &site)?,
            Verb::Ls { name: None, json } => list(&vault, json)?,
            Verb::Ls { name: Some(name), json } => show(&vault, &name, json)?,
            Verb::Rm { name } if vault.remove_login(&name)? => {}
            Verb::Rm { name } => return Err(unknown(&name)),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn unknown(name: &str) -> Error {
    Error::new(format!("no login is named {name}; see `bulkhead login ls`"))
}

fn import(vault: &Vault, name: &str, file: Option<&Path>, sites: &[HostName]) -> Result<(), Error> {
    let source: Box<dyn Read> = match file.filter(|path| *path != Path::new("-")) {
        Some(path) if path.to_string_lossy().contains('=') && !path.exists() => {
            return Err(Error::new(
                "give the cookies in a file or on stdin: other users and your shell's history can \
                 see an argument",
            ));
        }
        Some(path) => Box::new(File::open(path).map_err(|cause| Error::io("read", path, cause))?),
        None if io::stdin().is_terminal() => {
            return Err(Error::new("name a file with the cookies, or pipe them in"));
        }
        None => Box::new(io::stdin()),
    };
    let (path, mut bytes) = (file.unwrap_or(Path::new("stdin")), Vec::new());
    let read = source.take(Import::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    let found = read.and_then(|_| Import::read(&bytes, sites).map_err(io::Error::other));
    let found = found.map_err(|cause| Error::io("import", path, cause))?;
    vault.set_login(name, &found.cookies)?;

    let mut text = format!("{name} has {} for {}", count(&found.cookies), domains(&found.cookies));
    for (count, kind) in [(found.expired, "expired"), (found.foreign, "for other sites")] {
        text.extend((count > 0).then(|| format!("; left out {count} {kind}")));
    }
    text.extend(found.has_storage.then_some("; local storage is not imported"));
    say(text);
    Ok(())
}

fn list(vault: &Vault, json: bool) -> Result<(), Error> {
    let mut logins = Vec::new();
    for entry in vault.logins()? {
        logins.extend(vault.login(&entry.name)?.map(|cookies| (entry, cookies)));
    }
    if json {
        let logins = logins.iter().map(|(entry, cookies)| {
            let cookies: Vec<_> = cookies.iter().map(describe).collect();
            json!({"name": entry.name, "updated_unix": unix(entry.updated), "cookies": cookies})
        });
        return print_json(&json!({"version": 1, "logins": logins.collect::<Vec<_>>()}));
    }
    let rows = logins.into_iter().map(|(entry, cookies)| {
        let age = roughly(entry.updated.elapsed().unwrap_or_default());
        [entry.name, cookies.len().to_string(), format!("{age} ago"), domains(&cookies)]
    });
    print_table(["NAME", "COOKIES", "UPDATED", "DOMAINS"], rows.collect())
}

fn show(vault: &Vault, name: &str, json: bool) -> Result<(), Error> {
    let cookies = vault.login(name)?.ok_or_else(|| unknown(name))?;
    if json {
        let cookies: Vec<_> = cookies.iter().map(describe).collect();
        return print_json(&json!({"version": 1, "name": name, "cookies": cookies}));
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let rows = cookies.iter().map(|cookie| {
        let left = |end: i64| Duration::from_secs(end.unsigned_abs()).saturating_sub(now);
        let end = cookie.expires.map_or("never".into(), |end| format!("in {}", roughly(left(end))));
        let hidden = if cookie.http_only { "yes" } else { "no" }.into();
        [
            cookie.name.clone(),
            domain(cookie),
            cookie.path.clone(),
            end,
            word(cookie.same_site),
            hidden,
        ]
    });
    print_table(["COOKIE", "DOMAIN", "PATH", "EXPIRES", "SAME SITE", "HTTP ONLY"], rows.collect())
}

fn describe(cookie: &Cookie) -> Value {
    json!({
        "name": cookie.name,
        "domain": domain(cookie),
        "path": cookie.path,
        "expires_unix": cookie.expires,
        "same_site": cookie.same_site,
        "http_only": cookie.http_only,
    })
}

/// As browsers show it: with a dot before it if the names under it get the cookie too.
fn domain(cookie: &Cookie) -> String {
    format!("{}{}", if cookie.subdomains { "." } else { "" }, cookie.domain)
}

fn domains(cookies: &[Cookie]) -> String {
    Vec::from_iter(cookies.iter().map(domain).collect::<BTreeSet<_>>()).join(", ")
}

fn count(cookies: &[Cookie]) -> String {
    format!("{} cookie{}", cookies.len(), if cookies.len() == 1 { "" } else { "s" })
}
