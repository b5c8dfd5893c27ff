//! Secrets, request rules and private hosts.

mod common;

use std::time::Duration;

use bulkhead_plan::secret::Source;
use common::{plan, resolve};

fn shown(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

#[test]
fn secrets_and_allow_rules_allow_their_hosts_and_deny_rules_do_not() {
    let file = "[[network.rule]]\nhost = 'a.test'\nmethods = 'get, head'\npaths = ['/x/**']\n\
                [[network.rule]]\nhost = 'no.test'\naction = 'deny'\n\
                [secrets.KEY]\nhosts = ['b.test']";
    let flags = "secret=KEY@c.test:8443 secret=DB@localhost:5432 private=p.test";
    let network = plan(file, flags).network;
    assert_eq!(shown(&network.allow), "b.test; c.test:8443; 127.0.0.1:5432; p.test; a.test");
    assert_eq!(shown(&network.rules), "allow GET,HEAD a.test /x/**; deny * no.test /**");
    assert_eq!(shown(&network.secrets[0].hosts), "b.test; c.test:8443");
    assert_eq!(network.secrets[1].source, Source::Vault("DB".into()));
    assert_eq!(shown(&network.private), "p.test");
}

#[test]
fn a_presets_ssh_port_is_not_inspected() {
    let network = plan("", "secret=KEY@@github allow=@github").network;
    let host = "github.com".parse().unwrap();
    assert!(network.inspects(&host, 443) && !network.inspects(&host, 22));
}

#[test]
fn a_secret_takes_its_source_places_and_budget() {
    let file = "[secrets.A]\nrefresh = '5m'\ncommand = ['pass', 'show', 'a b']\nhosts = '@openai'\n\
                headers = ['X-Key']\nrequests = 9\nrate = '60/min'\nexpires = '1h'\n\
                [secrets.B]\nhosts = 'b.test'\nfile = '~/b'";
    let secrets = plan(file, "").network.secrets;
    let words = ["pass", "show", "a b"].map(String::from).into();
    let minutes = Duration::from_mins;
    assert_eq!(secrets[0].source, Source::Command { words, refresh: Some(minutes(5)) });
    assert_eq!(secrets[0].headers, ["x-key"]);
    let budget = secrets[0].budget;
    assert_eq!((budget.requests, budget.rate), (Some(9), Some((60, minutes(1)))));
    assert_eq!(budget.expires, Some(minutes(60)));
    assert_eq!(secrets[1].source, Source::File("/home/u/b".into()));
}

#[test]
fn a_mistake_is_named_and_a_misplaced_value_is_not_repeated() {
    let secret = |more: &str| format!("[secrets.KEY]\nhosts = 'a.test'\n{more}");
    let rule = |more: &str| format!("[[network.rule]]\nhost = 'a.test'\n{more}");
    for (file, flags, expected) in [
        (String::new(), "secret=KEY=made-up@a.test", "write NAME@HOST"),
        (String::new(), "secret=made-up@a.test", "a name is up to 128"),
        (String::new(), "secret=KEY@", "not a host name"),
        (String::new(), "secret=TOKEN@a.test env=TOKEN", "also given by --env"),
        (String::new(), "secret=KEY@a.test deny=a.test", "opens nothing"),
        ("[secrets]\nKEY = 'made-up'".into(), "", "put keys under `[secrets.NAME]`"),
        ("[secrets.KEY]".into(), "", "needs `hosts`"),
        (secret("value = 'made-up'"), "", ":3: unknown key `value`"),
        (secret("header = 'x'"), "", "did you mean `headers`?"),
        (secret("headers = 'Host'"), "", "steers the request"),
        (secret("env = 'A'\nfile = 'b'"), "", "keep only one"),
        (secret("command = 'pass show x'"), "", "write a list"),
        (secret("refresh = '1m'"), "", "no `command`"),
        (secret("rate = '60'"), "", "not a rate"),
        (secret("requests = 0"), "", "from 1 up"),
        ("[[network.rule]]\nmethods = 'GET'".into(), "", "needs a `host`"),
        (rule("methods = []"), "", "is empty"),
        (rule("methods = '*'"), "", "not a method"),
        (rule("paths = 'x/**'"), "", "must start with `/`"),
        (rule("paths = '/x?y=1'"), "", "only the path"),
        (rule("paths = '/x**'"), "", "between slashes"),
        (rule("paths = '/{a,b}'"), "", "only `*` and `**`"),
        (rule("action = 'deny'"), "allow=a.test:8443", "write `a.test:8443`"),
    ] {
        let error = resolve(&file, flags).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("made-up"), "{error}");
    }
}
