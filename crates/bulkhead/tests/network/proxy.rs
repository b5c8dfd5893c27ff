//! A company proxy that the caller's variables name.

use crate::servers::{Mock, VALUE};
use crate::support::{Host, Ran, each_caller};

const LOGIN: &str = "me:made-up%20p%40ss";

fn through(host: &Host, url: &str, flags: &str, script: &str) -> Ran {
    let mut command = host.sandboxed(flags, script);
    Ran::of(command.env("HTTPS_PROXY", url).env("http_proxy", url).env("KEY", VALUE))
}

#[test]
fn allowed_traffic_goes_through_it_and_its_password_stays_outside() {
    let mock = Mock::of("proxy", VALUE);
    let flags = format!("{} --allow a.test,db.test:7000 --secret KEY@b.test", mock.ca());
    let script = r#"curl -sS https://a.test/1; curl -sS -H "x-api-key: $KEY" https://b.test/2
        bash -c 'head -1 </dev/tcp/db.test/7000'; curl -sS http://a.test/3 | grep -i -e GET -e proxy
        curl -s https://unlisted.test/; cat /proc/[0-9]*/environ 2>/dev/null | grep -ci proxy; :"#;
    each_caller(|host| {
        for (scheme, server) in [("http", "proxy"), ("https", "tls_proxy")] {
            let url = format!("{scheme}://{LOGIN}@127.0.0.1:{}", mock.port(server));
            let ran = through(host, &url, &flags, script);
            let quoted = format!(
                "GET http://a.test/3 HTTP/1.1\r\nproxy-authorization: Basic {}\r",
                "*".repeat(20)
            );
            assert_eq!(ran.ok(), format!("hello\nhello\nready\n{quoted}\n0"));
            let seen = mock.seen();
            let lines = seen.iter().filter_map(|it| it["line"].as_str()?.strip_prefix("proxy "));
            let tunnels = "CONNECT a.test:443, CONNECT b.test:443, CONNECT db.test:7000";
            assert_eq!(
                lines.collect::<Vec<_>>().join(", "),
                format!("{tunnels}, GET http://a.test/3")
            );
            assert!(seen.iter().any(|request| request["headers"]["x-api-key"] == VALUE));
        }
    });
}

#[test]
fn a_failure_of_the_proxy_is_explained() {
    let (mock, host) = (Mock::of("proxy", VALUE), Host::new());
    let run =
        |url: &str, target| through(&host, url, "--allow a.test", &format!("curl -sS {target}"));
    let wrong = format!("http://me:wrong@127.0.0.1:{}", mock.port("proxy"));
    run(&wrong, "https://a.test").fails("it answered 407");
    run(&wrong, "http://a.test").fails("it answered 407");
    let untrusted = format!("https://{LOGIN}@127.0.0.1:{}", mock.port("tls_proxy"));
    run(&untrusted, "https://a.test").fails("its certificate is refused");
    let socks = run(&format!("socks5://{LOGIN}@127.0.0.1:1"), "https://a.test");
    socks.refused("pass --proxy none");
    assert!(!socks.stderr.contains("made-up"));
}

#[test]
fn no_proxy_a_pin_and_the_flag_lead_past_it() {
    let (mock, host) = (Mock::of("proxy web", VALUE), Host::new());
    let (url, port) = (format!("{LOGIN}@127.0.0.1:{}", mock.port("proxy")), mock.port("http"));
    host.write("../hosts", "127.0.0.1 a.test\n");
    let own_mounts = if host.uid() == 0 { "unshare -m" } else { "unshare -mc --keep-caps" };
    let pin = mock.pin(&format!("a.test:{port}"), "http");
    for (variable, flag, first) in [
        ("", "", "proxy CONNECT"),
        ("NO_PROXY=.test", "", "GET /"),
        ("", "--proxy none", "GET /"),
        ("", &*pin, "GET /"),
    ] {
        host.outside(&format!(
            "{own_mounts} sh -c 'mount --bind ../hosts /etc/hosts && HTTPS_PROXY={url} {variable} \
             $RUN {flag} --allow a.test:{port},127.0.0.0/8:{port} -- curl -s a.test:{port}'"
        ));
        assert!(mock.lines().starts_with(first), "{variable}{flag}");
    }
}
