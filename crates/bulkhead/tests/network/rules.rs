//! Request rules. How paths are read is tested as data, in the gateway.

use crate::servers::{Mock, SHELL, ask, policy};
use crate::support::{Host, each_caller};

const RULES: &str = "
[[network.rule]]
host = 'a.test'
methods = ['GET', 'POST']
paths = ['/repos/acme/**']

[[network.rule]]
host = 'a.test'
action = 'deny'
paths = ['/repos/*/keys']";

#[test]
fn a_request_passes_only_if_the_rules_allow_it_and_a_403_says_why() {
    let mock = Mock::new().with_http2();
    let cases = [
        (
            "/repos/other/x",
            "no request rule allows it. The rules for this host are: allow GET,POST",
        ),
        ("/repos/acme/x -X DELETE", "refused DELETE /repos/acme/x on a.test"),
        ("/repos/acme/keys", "it matches the rule `deny"),
        ("/repos/acme/../other", "its path can be read in two ways"),
        ("/repos/acme/%2e%2e/other", "its path can be read in two ways"),
        ("/repos/acme/x -H 'X-HTTP-Method-Override: DELETE'", "no request rule allows it"),
        ("/repos/acme/x?_method=DELETE", "no request rule allows it"),
        ("/repos/acme/x -H 'X-Original-URL: /repos/other'", "can be read in two ways"),
        ("/repos/acme/x -H 'Host: b.test'", "it is for b.test"),
        ("/repos/other -T /usr/bin/git", "refused PUT /repos/other"),
    ];
    each_caller(|host| {
        for (port, server) in [(80, "http"), (443, "https"), (443, "http2")] {
            let pin = mock.pin(&format!("a.test:{port}"), server);
            let flags = format!("{} {} {pin}", policy(host, RULES), mock.ca());
            let mut shell = host.start(&flags, &format!("set -f; {SHELL}"));
            let scheme = if port == 80 { "http" } else { "https" };
            let curl = format!("curl -sS --path-as-is -w %{{http_code}} {scheme}://a.test");
            for (request, why) in cases {
                let answer = ask(&mut shell, &format!("{curl}{request}"));
                assert!(
                    answer.contains(why) && answer.ends_with("403"),
                    "{server} {request}: {answer}"
                );
            }
            assert!(ask(&mut shell, &format!("{curl}/repos/acme/x")).ends_with("200"));
            assert_eq!(mock.lines(), "GET /repos/acme/x");
        }
    });
}

#[test]
fn framing_with_two_readings_is_refused_in_its_turn() {
    let (mock, host) = (Mock::new(), Host::new());
    let program = r"import socket, ssl
start = 'POST /repos/acme/{} HTTP/1.1\r\nHost: a.test\r\n'
for rest in [
    'Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n',
    'Content-Length: 0\r\nContent-Length: 1\r\n\r\nx',
    'Host: b.test\r\n\r\n',
]:
    plain = socket.create_connection(('a.test', 443))
    client = ssl.create_default_context().wrap_socket(plain, server_hostname='a.test')
    client.sendall((start.format('good') + '\r\n' + start.format('bad') + rest).encode())
    text = client.makefile().read()
    print(0 < text.find('hello') < text.find(' 403 ') < text.find('malformed or ambiguous HTTP'))";
    let ran = host.python(&mock.and(&policy(&host, RULES)), program);
    assert_eq!(ran.ok(), "True\nTrue\nTrue");
    assert_eq!(mock.lines(), ["POST /repos/acme/good"; 3].join(", "));
}

#[test]
fn rules_hold_on_any_port_and_nothing_but_http_passes_there() {
    let (mock, host) = (Mock::new(), Host::new());
    let rules = policy(&host, "[[network.rule]]\nhost = 'a.test:8000-8001'\nmethods = 'GET'");
    let pins = format!("{} {}", mock.pin("a.test:8000", "http"), mock.pin("a.test:8001", "https"));
    let script = r#"for url in http://a.test:8000 https://a.test:8001; do
        for method in GET PUT; do curl -s -o /dev/null -w '%{http_code} ' -X $method $url; done; done
        redis-cli -h a.test -p 8000 ping 2>/dev/null; :"#;
    let ran = host.run(&format!("{rules} {pins} {}", mock.ca()), script);
    assert_eq!(ran.ok(), "200 403 200 403");
    assert!(ran.stderr.contains("PUT /: no request rule") && ran.stderr.contains("malformed"));
    assert_eq!(mock.lines(), "GET /, GET /");
}
