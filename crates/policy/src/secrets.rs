//! `[secrets.NAME]` and `--secret`. No message quotes what might be a value in the wrong place.

use std::time::Duration;

use bulkhead_plan::secret::{Secret, Source};

use crate::draft::{Draft, Setting};
use crate::error::quote;
use crate::keys::{Key, Kind};
use crate::{Error, network, units};

/// Each costs a search through every response from its hosts.
const MAX_SECRETS: usize = 64;
/// A rate's window keeps the time of each request.
const MAX_RATE: u32 = 1_000_000;

#[rustfmt::skip]
pub(crate) static FIELDS: &[Key] = &[
    Key::many("secrets.NAME.hosts", Kind::Hosts, "The only hosts that get the value; allows them",
        |d, s| bind(d, d.secrets.len().saturating_sub(1), s.text()?, s),
    ),
    Key::one("secrets.NAME.vault", Kind::Text, "Take the value from this entry of the vault",
        |d, s| source(d, Source::Vault(name(s.text()?)?)),
    ),
    Key::one("secrets.NAME.env", Kind::Text, "Take the value from this variable of the caller's",
        |d, s| source(d, Source::Env(name(s.text()?)?)),
    ),
    Key::one("secrets.NAME.file", Kind::Text, "Take the value from this file",
        |d, s| source(d, Source::File(d.path(s)?)),
    ),
    Key::many("secrets.NAME.command", Kind::Text, "Take the value from what this program prints",
        |d, s| word(d, s.text()?),
    ).never_empty(),
    Key::one("secrets.NAME.refresh", Kind::Amount, "Run the command again after this time",
        |d, s| { current(d)?.refresh = units::timeout(s.text()?)?; Ok(()) },
    ),
    Key::one("secrets.NAME.optional", Kind::Switch, "Leave the variable unset if there is no value",
        |d, s| { current(d)?.secret.optional = s.switch()?; Ok(()) },
    ),
    Key::many("secrets.NAME.headers", Kind::Words, "Further headers that may carry it",
        |d, s| { current(d)?.secret.headers.push(header(s.text()?)?); Ok(()) },
    ),
    Key::many("secrets.NAME.query", Kind::Words, "Query parameters that may carry it",
        |d, s| { current(d)?.secret.query.push(plain(s.text()?)?); Ok(()) },
    ),
    Key::one("secrets.NAME.prefix", Kind::Text, "What the handle starts with",
        |d, s| { current(d)?.secret.prefix = Some(plain(s.text()?)?); Ok(()) },
    ),
    Key::one("secrets.NAME.database_tls", Kind::Switch,
        "Whether a PostgreSQL or Redis login needs verified TLS (default: true)",
        |d, s| { current(d)?.secret.database_tls = s.switch()?; Ok(()) },
    ),
    Key::one("secrets.NAME.requests", Kind::Amount, "Requests over the sandbox's life",
        |d, s| { current(d)?.secret.budget.requests = Some(count(s.text()?)?); Ok(()) },
    ),
    Key::one("secrets.NAME.rate", Kind::Text, "Requests in a window, such as 60/1m",
        |d, s| { current(d)?.secret.budget.rate = Some(rate(s.text()?)?); Ok(()) },
    ),
    Key::one("secrets.NAME.expires", Kind::Amount, "How long after the start the handle works",
        |d, s| { current(d)?.secret.budget.expires = units::timeout(s.text()?)?; Ok(()) },
    ),
];

/// One secret, as far as it has been read.
pub(crate) struct Written {
    secret: Secret,
    source: Option<Source>,
    refresh: Option<Duration>,
}

/// Reads the name of a table, or the flag's `NAME@HOST`, which adds to a table of that name.
pub(crate) fn open<'a>(draft: &mut Draft<'a>, setting: &'a Setting) -> Result<(), String> {
    let text = setting.value.to_str().unwrap_or_default();
    let (written, hosts) = match text.split_once('@') {
        _ if !setting.is_flag() => (text, None),
        Some((name, hosts)) if !name.contains('=') => (name, Some(hosts)),
        _ => {
            return Err(
                "write NAME@HOST, as in GITHUB_TOKEN@api.github.com; the value comes from \
                        `bulkhead secret set NAME` or from your $NAME"
                    .into(),
            );
        }
    };
    let name = name(written)?;
    let known = draft.secrets.iter().position(|(other, _)| other.secret.name == name);
    let index = known.unwrap_or(draft.secrets.len());
    if index == MAX_SECRETS {
        return Err(format!("a sandbox can have at most {MAX_SECRETS} secrets"));
    }
    if known.is_none() {
        let written = Written { secret: Secret::new(name), source: None, refresh: None };
        draft.secrets.push((written, setting));
    }
    let mut hosts = hosts.into_iter().flat_map(|hosts| hosts.split(','));
    hosts.try_for_each(|host| bind(draft, index, host.trim(), setting))
}

fn bind<'a>(
    draft: &mut Draft<'a>,
    index: usize,
    host: &str,
    setting: &'a Setting,
) -> Result<(), String> {
    let rules = network::inspected(host)?;
    let (written, _) = draft.secrets.get_mut(index).ok_or("it is outside a secret")?;
    for rule in &rules {
        if !written.secret.hosts.contains(rule) {
            written.secret.hosts.push(rule.clone());
        }
    }
    draft.allow.push((rules, setting));
    Ok(())
}

fn current<'d>(draft: &'d mut Draft<'_>) -> Result<&'d mut Written, String> {
    draft.secrets.last_mut().map(|(it, _)| it).ok_or_else(|| "it is outside a secret".into())
}

fn source(draft: &mut Draft<'_>, source: Source) -> Result<(), String> {
    match current(draft)?.source.replace(source) {
        Some(_) => Err("keep only one of `vault`, `env`, `file` and `command`".into()),
        None => Ok(()),
    }
}

fn word(draft: &mut Draft<'_>, word: &str) -> Result<(), String> {
    if let Some(Source::Command { words, .. }) = &mut current(draft)?.source {
        words.push(word.into());
        return Ok(());
    }
    if !word.starts_with('/') && (word.is_empty() || word.contains([' ', '/'])) {
        return Err("write a list that starts with a program on PATH or an absolute path, \
                    as in [\"pass\", \"show\", \"github\"]"
            .into());
    }
    source(draft, Source::Command { words: vec![word.into()], refresh: None })
}

fn name(text: &str) -> Result<String, String> {
    let problem = "a name is up to 128 letters, digits and `_`, and starts with no digit";
    Secret::is_name(text).then(|| text.to_owned()).ok_or_else(|| problem.into())
}

fn plain(text: &str) -> Result<String, String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=64).contains(&text.len()) || !text.bytes().all(allowed) {
        return Err(format!("{} is not up to 64 letters, digits, `.`, `_` and `-`", quote(text)));
    }
    Ok(text.to_owned())
}

fn header(text: &str) -> Result<String, String> {
    let name = plain(text)?.to_ascii_lowercase();
    if ["host", "content-length", "transfer-encoding", "connection", "upgrade"].contains(&&*name) {
        return Err(format!("{} steers the request, so it cannot carry a secret", quote(text)));
    }
    Ok(name)
}

fn count(text: &str) -> Result<u64, String> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| format!("{} is not a whole number from 1 up", quote(text)))
}

/// Reads `60/1m`, or `60/m`.
fn rate(text: &str) -> Result<(u32, Duration), String> {
    let read = || {
        let (count, window) = text.split_once('/')?;
        let count = count.trim().parse().ok().filter(|count| (1..=MAX_RATE).contains(count))?;
        let one = if window.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        Some((count, units::timeout(&format!("{one}{}", window.trim())).ok()??))
    };
    read()
        .ok_or_else(|| format!("{} is not a rate such as 60/1m, from 1 to {MAX_RATE}", quote(text)))
}

/// Checks each secret as a whole, and puts it into the plan.
pub(crate) fn finish(draft: &mut Draft<'_>) -> Result<(), Error> {
    for (Written { mut secret, source, refresh }, setting) in std::mem::take(&mut draft.secrets) {
        let name = &secret.name;
        let refuse = |problem: String| Err(draft.blame(setting, &problem));
        if secret.hosts.is_empty() {
            return refuse(format!("{name} needs `hosts`, the only places where it may go"));
        }
        secret.source = match (source.unwrap_or(secret.source), refresh) {
            (Source::Command { words, .. }, refresh) => Source::Command { words, refresh },
            (_, Some(_)) => return refuse(format!("{name} has `refresh` but no `command`")),
            (source, None) => source,
        };
        if let Some((_, other)) = draft.variables.get(name.as_str()) {
            return refuse(format!("{name} is also given by {}; remove that", draft.cite(other)));
        }
        draft.plan.network.secrets.push(secret);
    }
    Ok(())
}
