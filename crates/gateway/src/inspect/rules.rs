//! Judges a request by its method and path. Nothing here does I/O.
//!
//! Servers differ on what a path means, so it is read in each way that one might. A request passes
//! only if every reading passes.

use bulkhead_plan::event::Reason;
use bulkhead_plan::request::{Action, RequestRule};
use percent_encoding::percent_decode;

/// Real paths are shorter, and the work grows with the length.
const PATH_BYTES: usize = 8 * 1024;
/// A proxy in front of the server may decode once too.
const DECODINGS: usize = 2;

/// One way to cut a path into segments.
#[derive(Clone, Copy)]
struct Reading {
    /// How often it is decoded before it is cut, so that `%2F` and `\` separate.
    decodes_first: usize,
    /// Whether a segment ends at `;`, as in Java's servers.
    drops_parameters: bool,
    /// Whether `//` is `/`.
    merges_slashes: bool,
}

type Segments = Vec<Vec<u8>>;

impl Reading {
    fn all() -> impl Iterator<Item = Self> {
        (0..4 * (DECODINGS + 1)).map(|number| Self {
            decodes_first: number / 4,
            drops_parameters: number & 2 != 0,
            merges_slashes: number & 1 != 0,
        })
    }

    fn of(self, path: &str) -> Segments {
        let decode = |bytes: &[u8]| percent_decode(bytes).collect::<Vec<_>>();
        let path = (0..self.decodes_first).fold(path.as_bytes().to_vec(), |it, _| decode(&it));
        let separates = |byte: &u8| *byte == b'/' || (*byte == b'\\' && self.decodes_first > 0);
        let mut segments = Segments::new();
        for segment in path.split(separates).skip(1) {
            let end = segment.iter().position(|byte| *byte == b';' && self.drops_parameters);
            let segment = &segment[..end.unwrap_or(segment.len())];
            segments.pop_if(|last| last.is_empty() && self.merges_slashes);
            segments.push(if self.decodes_first == 0 { decode(segment) } else { segment.into() });
        }
        segments
    }
}

/// The rule that allows a request, if its host has allow rules. Otherwise why it is refused, and
/// by which deny rule.
pub type Outcome<'a> = Result<Option<&'a RequestRule>, (Reason, Option<&'a RequestRule>)>;

/// `rules` are those of the request's host and port.
pub fn judge<'a>(rules: &[&'a RequestRule], method: &str, path: &str) -> Outcome<'a> {
    let is_plain = |text: &str| !text.contains(['%', ';', '\\']) && !text.contains("//");
    let mut globs = rules.iter().flat_map(|rule| &rule.paths);
    let count = if is_plain(path) && globs.all(|glob| is_plain(glob)) { 1 } else { usize::MAX };
    if path.len() > PATH_BYTES || !is_well_encoded(path) {
        return Err((Reason::BadPath, None));
    }
    let mut outcomes = Vec::new();
    for reading in Reading::all().take(count) {
        let segments = reading.of(path);
        if segments.iter().any(|segment| is_treacherous(segment)) {
            return Err((Reason::BadPath, None));
        }
        outcomes.push(judge_one(rules, method, &segments, reading));
    }
    match outcomes.iter().find(|outcome| outcome.is_err()) {
        Some(_) if outcomes.iter().any(Result::is_ok) => Err((Reason::BadPath, None)),
        _ => outcomes[0],
    }
}

fn is_well_encoded(path: &str) -> bool {
    let is_hex = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    path.split('%').skip(1).all(is_hex)
}

/// Dot segments, also as Windows reads them, and bytes at which some servers stop.
fn is_treacherous(segment: &[u8]) -> bool {
    let is_overlong = |byte: &u8| matches!(byte, 0xc0 | 0xc1);
    matches!(segment.trim_ascii_end(), b"." | b"..")
        || segment.iter().any(|byte| byte.is_ascii_control() || is_overlong(byte))
}

fn judge_one<'a>(
    rules: &[&'a RequestRule],
    method: &str,
    path: &[Vec<u8>],
    reading: Reading,
) -> Outcome<'a> {
    let with = |action| rules.iter().copied().filter(move |rule| rule.action == action);
    if let Some(rule) = with(Action::Deny).find(|rule| covers(rule, method, path, reading)) {
        return Err((Reason::RequestRule, Some(rule)));
    }
    match with(Action::Allow).find(|rule| covers(rule, method, path, reading)) {
        None if with(Action::Allow).next().is_some() => Err((Reason::NoRequestRule, None)),
        rule => Ok(rule),
    }
}

/// Many servers ignore letter case and a last slash, so a deny rule does too.
fn covers(rule: &RequestRule, method: &str, path: &[Vec<u8>], reading: Reading) -> bool {
    let loose = rule.action == Action::Deny;
    let same = |a: &u8, b: &u8| a == b || (loose && a.eq_ignore_ascii_case(b));
    let trimmed = |segments: &[Vec<u8>]| match segments.last() {
        Some(last) if loose && last.is_empty() => segments.len() - 1,
        _ => segments.len(),
    };
    let covers_method = |own: &String| own == method || (loose && own.eq_ignore_ascii_case(method));
    let covers_path = |glob: &String| {
        let glob = reading.of(glob);
        let segment = |glob: &Vec<u8>, text: &Vec<u8>| wildcard(glob, text, |it| *it == b'*', same);
        let is_deep = |glob: &Vec<u8>| glob == b"**";
        wildcard(&glob, path, is_deep, segment)
            || wildcard(&glob[..trimmed(&glob)], &path[..trimmed(path)], is_deep, segment)
    };
    (rule.methods.is_empty() || rule.methods.iter().any(covers_method))
        && (rule.paths.is_empty() || rule.paths.iter().any(covers_path))
}

/// Matches a pattern in which a star stands for any run of items, without backtracking further
/// than the last star.
fn wildcard<T>(
    pattern: &[T],
    text: &[T],
    is_star: impl Fn(&T) -> bool,
    same: impl Fn(&T, &T) -> bool,
) -> bool {
    let (mut at, mut done, mut retry) = (0, 0, None);
    while done < text.len() {
        match (pattern.get(at), retry) {
            (Some(item), _) if is_star(item) => (at, retry) = (at + 1, Some((at + 1, done))),
            (Some(item), _) if same(item, &text[done]) => (at, done) = (at + 1, done + 1),
            (_, Some((after, from))) => {
                (at, done, retry) = (after, from + 1, Some((after, from + 1)))
            }
            (_, None) => return false,
        }
    }
    pattern[at..].iter().all(is_star)
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::event::Reason::{BadPath, NoRequestRule, RequestRule as Denied};

    use super::*;

    /// Rules are `METHOD GLOB` with `|` between. A deny rule starts with `!`.
    fn outcome(rules: &str, request: &str) -> Result<(), Reason> {
        let rules = rules.split('|').map(|text| {
            let mut rule = RequestRule::new("a.test".parse().unwrap());
            rule.action = if text.starts_with('!') { Action::Deny } else { Action::Allow };
            let (method, glob) = text.trim_start_matches('!').split_once(' ').unwrap();
            rule.methods.extend((method != "*").then(|| method.into()));
            rule.paths.push(glob.into());
            rule
        });
        let rules: Vec<_> = rules.collect();
        let (method, path) = request.split_once(' ').unwrap();
        judge(&rules.iter().collect::<Vec<_>>(), method, path).map(drop).map_err(|it| it.0)
    }

    #[test]
    fn an_allow_rule_passes_only_what_every_server_reads_as_inside_it() {
        for (request, expected) in [
            ("GET /repos/acme", Ok(())),
            ("GET /repos/acme/", Ok(())),
            ("GET /repos/acme/x/y.git", Ok(())),
            ("GET /repos/%61cme/a%2Fb//c;v=1/100%25", Ok(())),
            ("POST /repos/acme/x", Err(NoRequestRule)),
            ("get /repos/acme/x", Err(NoRequestRule)),
            ("GET /repos/acme2/x", Err(NoRequestRule)),
            ("GET /repos/ACME/x", Err(NoRequestRule)),
            ("GET /repos/acme/../other", Err(BadPath)),
            ("GET /repos/acme/./x", Err(BadPath)),
            ("GET /repos/acme/%2e%2E/other", Err(BadPath)),
            ("GET /repos/acme/%252e%252e/other", Err(BadPath)),
            ("GET /repos/acme/x%2F..%2F..%2Fother", Err(BadPath)),
            ("GET /repos/acme/..;/other", Err(BadPath)),
            ("GET /repos/acme/..%20/other", Err(BadPath)),
            (r"GET /repos/acme/x\..\..\other", Err(BadPath)),
            ("GET /repos/acme/%c0%ae%c0%ae/other", Err(BadPath)),
            ("GET /repos/acme/%u002e%u002e/other", Err(BadPath)),
            ("GET /repos/acme/x%00", Err(BadPath)),
            ("GET /repos%2Facme/x", Err(BadPath)),
            ("GET //repos/acme/x", Err(BadPath)),
            ("GET /repos/acme;x/y", Err(BadPath)),
        ] {
            assert_eq!(outcome("GET /repos/acme/**", request), expected, "{request}");
        }
    }

    #[test]
    fn a_deny_rule_wins_however_the_request_is_spelled() {
        for (request, expected) in [
            ("DELETE /x/keys/1", Ok(())),
            ("GET /x/keys", Ok(())),
            ("DELETE /x/keys", Err(Denied)),
            ("delete /X/KEYS/", Err(Denied)),
            ("DELETE /x/%6beys", Err(Denied)),
            ("DELETE /x//keys", Err(BadPath)),
            ("DELETE /x/keys;a", Err(BadPath)),
            ("DELETE /x%2Fkeys", Err(BadPath)),
        ] {
            for rules in ["* /**|!DELETE /*/keys", "!DELETE /*/keys"] {
                assert_eq!(outcome(rules, request), expected, "{request} under {rules}");
            }
        }
    }

    #[test]
    fn globs() {
        for (glob, path, matches) in [
            ("/", "/", true),
            ("/", "/a", false),
            ("/a/*", "/a/b/c", false),
            ("/a/*.json", "/a/b.c.json", true),
            ("/a/**/z", "/a/z", true),
            ("/a/**/z", "/a/z/b/z", true),
            ("/a/**/z", "/a/z/b", false),
            ("/projects/acme%2Fapp/**", "/projects/acme%2fapp/issues", true),
        ] {
            assert_eq!(
                outcome(&format!("* {glob}"), &format!("GET {path}")).is_ok(),
                matches,
                "{glob} {path}"
            );
        }
    }
}
