//! `[logins.NAME]` and `--login`.

use bulkhead_plan::check_name;
use bulkhead_plan::host::{HostPattern, HostRule};
use bulkhead_plan::login::Login;

use crate::draft::{Draft, Setting};
use crate::error::quote;
use crate::keys::{Key, Kind};
use crate::{Error, network};

/// Each holds its cookies in the supervisor's memory.
const MAX_LOGINS: usize = 16;

#[rustfmt::skip]
pub(crate) static FIELDS: &[Key] = &[
    Key::many("logins.NAME.hosts", Kind::Hosts, "The only hosts that get its cookies; allows them",
        |d, s| bind(d, d.logins.len().saturating_sub(1), s.text()?, s),
    ),
    Key::many("logins.NAME.readable", Kind::Words,
        "Cookies that the sandbox may read, such as a CSRF token",
        |d, s| { current(d)?.readable.push(s.text()?.into()); Ok(()) },
    ),
    Key::one("logins.NAME.save", Kind::Switch,
        "Whether what the site sets is kept in the vault (default: true)",
        |d, s| { current(d)?.save = s.switch()?; Ok(()) },
    ),
];

/// Reads the name of a table, or the flag's `NAME@HOST`, which adds to a table of that name.
pub(crate) fn open<'a>(draft: &mut Draft<'a>, setting: &'a Setting) -> Result<(), String> {
    let text = setting.text()?;
    let (name, hosts) = match text.split_once('@') {
        _ if !setting.is_flag() => (text, None),
        Some((name, hosts)) if !name.contains('=') => (name, Some(hosts)),
        _ => {
            return Err("write NAME@HOST, as in work@app.example.com; the cookies come from \
                        `bulkhead login import NAME`"
                .into());
        }
    };
    check_name(name).map_err(|rule| format!("{} {rule}", quote(name)))?;
    let known = draft.logins.iter().position(|(other, _)| other.name == name);
    let index = known.unwrap_or(draft.logins.len());
    if index == MAX_LOGINS {
        return Err(format!("a sandbox can have at most {MAX_LOGINS} logins"));
    }
    if known.is_none() {
        draft.logins.push((Login::new(name), setting));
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
    for rule in &rules {
        if matches!(rule.pattern, HostPattern::Addresses(_)) {
            return Err(format!("{} is an address; a login is for a site's names", quote(rule)));
        }
        if rule.ports == Some((80, 80)) {
            return Err(format!("{} is plain HTTP, and cookies go only over TLS", quote(rule)));
        }
        let mut others = draft.logins.iter().enumerate().filter(|(at, _)| *at != index);
        let shares = |login: &Login| login.hosts.iter().any(|own| overlap(own, rule));
        if let Some((_, (other, _))) = others.find(|(_, (other, _))| shares(other)) {
            return Err(format!("{} already has the login {}; keep one", quote(rule), other.name));
        }
        let (login, _) = draft.logins.get_mut(index).ok_or("it is outside a login")?;
        if !login.hosts.contains(rule) {
            login.hosts.push(rule.clone());
        }
    }
    draft.allow.push((rules, setting));
    Ok(())
}

fn overlap(a: &HostRule, b: &HostRule) -> bool {
    let meets = |(first, last): &(u16, u16)| {
        b.allowed_ports().iter().any(|(low, high)| low <= last && first <= high)
    };
    (network::includes(&a.pattern, &b.pattern) || network::includes(&b.pattern, &a.pattern))
        && a.allowed_ports().iter().any(meets)
}

fn current<'d>(draft: &'d mut Draft<'_>) -> Result<&'d mut Login, String> {
    draft.logins.last_mut().map(|(it, _)| it).ok_or_else(|| "it is outside a login".into())
}

/// Checks each login as a whole, and puts it into the plan.
pub(crate) fn finish(draft: &mut Draft<'_>) -> Result<(), Error> {
    for (login, setting) in std::mem::take(&mut draft.logins) {
        if login.hosts.is_empty() {
            let problem = format!("{} needs `hosts`, the only places where it may go", login.name);
            return Err(draft.blame(setting, &problem));
        }
        draft.plan.network.logins.push(login);
    }
    Ok(())
}
