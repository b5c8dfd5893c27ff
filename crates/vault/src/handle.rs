//! Makes a handle that passes for a key of the same kind.

use crate::{Error, Value, random};

/// Public beginnings of keys, longest first within a family. Only these are ever copied from a
/// value, since any other beginning may be part of the secret.
#[rustfmt::skip]
const PREFIXES: &[&str] = &[
    "sk-ant-api03-", "sk-ant-oat01-", "sk-ant-admin01-", "sk-ant-", "sk-proj-", "sk-svcacct-",
    "sk-admin-", "sk-or-v1-", "sk-", "github_pat_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_",
    "glpat-", "hf_", "npm_", "pypi-", "xoxb-", "xoxp-", "xapp-", "AIza", "ya29.", "AKIA", "ASIA",
    "sk_live_", "sk_test_", "rk_live_", "rk_test_", "e2b_", "gsk_", "xai-", "pplx-", "tvly-", "r8_",
];

const HEX: &[u8] = b"0123456789abcdef";
const UPPER: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
const MIXED: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";

/// At least 64 bits in any of the alphabets. A handle works only in its own sandbox, so it has to
/// be unique there more than it has to resist guessing.
const LEAST_RANDOM: usize = 16;

/// A handle as long as the value, so that swapping one for the other keeps every length.
pub fn make(value: &Value, prefix: Option<&str>) -> Result<String, Error> {
    let value = value.expose();
    let known = PREFIXES.iter().copied().find(|known| value.starts_with(known));
    let rest = &value.as_bytes()[known.map_or(0, str::len)..];
    let fits = |alphabet: &&[u8]| rest.iter().all(|byte| alphabet.contains(byte));
    let alphabet = [HEX, UPPER].into_iter().find(fits).unwrap_or(MIXED);

    let mut handle = prefix.or(known).unwrap_or_default().to_owned();
    let length = value.len().max(handle.len() + LEAST_RANDOM);
    while handle.len() < length {
        let picks = random::<256>()?.into_iter().filter_map(|n| alphabet.get(usize::from(n % 64)));
        handle.extend(picks.take(length - handle.len()).map(|byte| char::from(*byte)));
    }
    Ok(handle)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(value: &str, prefix: Option<&str>) -> String {
        make(&Value::new(value.as_bytes()).unwrap(), prefix).unwrap()
    }

    #[test]
    fn a_handle_has_the_shape_of_its_value_and_nothing_else_of_it() {
        let value = format!("sk-ant-api03-{}", "made_up-".repeat(10));
        let handle = of(&value, None);
        assert!(handle.starts_with("sk-ant-api03-") && !handle.contains("made_"));
        assert_eq!(handle.len(), value.len());
        assert_ne!(handle, of(&value, None));

        let hex = of(&format!("e2b_{}", "0f".repeat(20)), None);
        assert!(hex["e2b_".len()..].bytes().all(|byte| HEX.contains(&byte)));
        assert!(!of("acme-prod-password", None).starts_with("acme-"));
        assert_eq!(of("x", Some("acme-")).strip_prefix("acme-").unwrap().len(), LEAST_RANDOM);
    }
}
