//! Tells a secret from other values, by its name and its shape.

use crate::text::{UNSET, among};

/// How the keys of well-known services start.
const PREFIXES: &str = "sk- sk_live_ rk_live_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xoxb- \
    xoxp- xapp- AKIA ASIA AIza hf_ gsk_ npm_ pypi- dckr_pat_ e2b_ tvly- xai- lsv2_";
const SECRET_WORDS: &str = "SECRET PASSWORD PASSWD PASS PASSPHRASE PWD TOKEN APIKEY CREDENTIAL \
    CREDENTIALS PAT";
/// Before `KEY`, these make it no secret.
const OPEN_KEYS: &str = "PUBLIC PUB GPG PUBLISHABLE SITE CACHE SORT PARTITION ROUTING PRIMARY \
    LABEL TOPOLOGY ANON";

/// What kind of secret `value` is, if it is one. `value` is as the file spells it.
pub(crate) fn kind(name: &str, value: &str) -> Option<&'static str> {
    by_shape(value).or_else(|| (is_secret_name(name) && is_literal(value)).then_some("a secret"))
}

pub(crate) fn by_shape(value: &str) -> Option<&'static str> {
    if value.contains("-----BEGIN") && value.contains("PRIVATE KEY-----") {
        return Some("a private key");
    }
    let in_token = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let is_key = |word: &str| {
        word.len() >= 20
            && word.bytes().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())
            && PREFIXES.split(' ').any(|prefix| word.starts_with(prefix))
    };
    if value.split(|c| !in_token(c)).any(is_key) {
        return Some("an API key");
    }
    let mut passwords = value.split("://").skip(1).filter_map(|rest| {
        let authority = rest.split(['/', ' ', '\n']).next()?;
        Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
    });
    passwords.any(is_literal).then_some("a URL with a password")
}

pub(crate) fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::with_capacity(name.len());
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_ascii_uppercase() {
            spaced.push(' ');
        }
        after_lower = c.is_ascii_lowercase();
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_uppercase() } else { ' ' });
    }
    let words: Vec<_> = spaced.split_whitespace().collect();
    match words[..] {
        [] | ["PWD" | "KEY"] | [.., "PROXY" | "MAX", "PASS" | "TOKEN"] => false,
        [.., "SECRET", "KEY", "BASE"] => true,
        [.., before, "KEY"] => !among(OPEN_KEYS, before),
        [.., "API", "KEYS"] => true,
        [.., last] => {
            among(SECRET_WORDS, last)
                || ["PASSWORD", "REQUIREPASS"].iter().any(|end| last.ends_with(end))
        }
    }
}

/// Whether it is a value at all, and not a switch, a path or a reference to one.
pub(crate) fn is_literal(value: &str) -> bool {
    let value = value.trim();
    let is_reference = value.contains(UNSET)
        || ["$(", "${", "{{"].iter().any(|start| value.contains(start))
        || value.starts_with('<') && value.ends_with('>')
        || value
            .strip_prefix('$')
            .is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_'));
    let is_path = ["/run/", "/etc/", "/var/", "/app/", "/home/", "/root/", "/secret", "./", "~/"]
        .iter()
        .any(|start| value.starts_with(start));
    let is_switch = among("true false yes no on off 0 1 none null", &value.to_ascii_lowercase());
    !(value.is_empty() || is_reference || is_path || is_switch)
}
