//! `[[network.rule]]`.

use bulkhead_plan::request::{Action, RequestRule};

use crate::draft::{Draft, Given, Setting};
use crate::error::quote;
use crate::keys::{Key, Kind};
use crate::{Error, network, words};

const ACTIONS: &[(&str, Action)] = &[("allow", Action::Allow), ("deny", Action::Deny)];
const GLOB_BYTES: usize = 1024;

#[rustfmt::skip]
pub(crate) static FIELDS: &[Key] = &[
    Key::one("network.rule.host", Kind::Text, "The host rule that it applies to",
        |d, s| current(d).map(|rule| rule.host = Some(s)),
    ),
    Key::one("network.rule.action", Kind::Choice(|| vec!["allow", "deny"]),
        "allow (the default) or deny, which always wins",
        |d, s| { current(d)?.denies = words::choose(s.text()?, ACTIONS)? == Action::Deny; Ok(()) },
    ),
    Key::many("network.rule.methods", Kind::Words, "HTTP methods (default: all)",
        |d, s| { current(d)?.methods.push(method(s.text()?)?); Ok(()) },
    ).never_empty(),
    Key::many("network.rule.paths", Kind::Text, "Globs for the path (default: all)",
        |d, s| { current(d)?.paths.push(glob(s.text()?)?); Ok(()) },
    ).never_empty(),
];

/// One table, as far as it has been read.
#[derive(Default)]
pub(crate) struct Written<'a> {
    host: Option<&'a Setting>,
    denies: bool,
    methods: Vec<String>,
    paths: Vec<String>,
}

fn current<'d, 'a>(draft: &'d mut Draft<'a>) -> Result<&'d mut Written<'a>, String> {
    draft.rules.last_mut().map(|(rule, _)| rule).ok_or_else(|| "it is outside a rule".into())
}

fn method(text: &str) -> Result<String, String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
        return Err(format!("{} is not a method such as GET; for all, leave it out", quote(text)));
    }
    Ok(text.to_ascii_uppercase())
}

fn glob(text: &str) -> Result<String, String> {
    let segments = || text.split('/');
    let problem = if !text.starts_with('/') {
        "must start with `/`; leave out the host"
    } else if text.len() > GLOB_BYTES {
        "is longer than 1024 bytes"
    } else if text.contains(['?', '#']) {
        "has a query or a fragment, and rules see only the path"
    } else if text.contains(['{', '}', '[', ']', '\\']) || text.contains(char::is_control) {
        "can hold only `*` and `**` as patterns; percent-encode other special characters"
    } else if text.contains("//") || segments().any(|segment| matches!(segment, "." | "..")) {
        "has an empty, `.` or `..` segment"
    } else if segments().any(|segment| segment.contains("**") && segment != "**") {
        "has `**` inside a segment; write it between slashes, as in /repos/**"
    } else {
        return Ok(text.to_owned());
    };
    Err(format!("{} {problem}", quote(text)))
}

/// Puts the rules into the plan. One that allows requests also allows its host.
pub(crate) fn finish(draft: &mut Draft<'_>) -> Result<(), Error> {
    let mut rules = Vec::new();
    for (written, table) in std::mem::take(&mut draft.rules) {
        let setting = written.host.ok_or_else(|| draft.blame(table, "it needs a `host`"))?;
        let hosts = setting.text().and_then(network::inspected);
        let hosts = hosts.map_err(|problem| draft.blame(setting, &problem))?;
        for host in &hosts {
            let mut rule = RequestRule::new(host.clone());
            rule.action = if written.denies { Action::Deny } else { Action::Allow };
            (rule.methods, rule.paths) = (written.methods.clone(), written.paths.clone());
            rules.push((rule, setting));
        }
        draft.allow.extend((!written.denies).then_some((hosts, setting)));
    }
    rules.iter().try_for_each(|rule| names_an_open_port(draft, rule))?;
    draft.plan.network.rules = rules.into_iter().map(|(rule, _)| rule).collect();
    Ok(())
}

/// A deny rule for 80 and 443 would silently miss a host that is allowed only on 8443.
fn names_an_open_port(
    draft: &Draft<'_>,
    (rule, setting): &Given<'_, RequestRule>,
) -> Result<(), Error> {
    let allowed = draft.allow.iter().flat_map(|(rules, _)| rules);
    let same: Vec<_> = allowed.filter(|allow| allow.pattern == rule.host.pattern).collect();
    let mut open = same.iter().flat_map(|allow| allow.allowed_ports());
    let own = rule.host.allowed_ports();
    match same.first() {
        Some(allow) if !open.any(|a| own.iter().any(|b| a.0 <= b.1 && b.0 <= a.1)) => {
            let problem = format!("it covers no port that is allowed; write {}", quote(allow));
            Err(draft.blame(setting, &problem))
        }
        _ => Ok(()),
    }
}
