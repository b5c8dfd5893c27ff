//! `bulkhead proxy`, the gateway of the exported Compose and pod forms.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{ChildStderr, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::servers::{Mock, policy};
use crate::support::{Host, Ran, Running, installed};

struct Proxy {
    running: Running,
    address: String,
    _messages: BufReader<ChildStderr>,
}

impl Proxy {
    fn start(host: &Host, words: &str) -> Self {
        let mut running =
            Running::of(host.bulkhead(words).arg("--listen=127.0.0.1:0").stderr(Stdio::piped()));
        let (mut messages, mut line) =
            (BufReader::new(running.child.stderr.take().unwrap()), String::new());
        messages.read_line(&mut line).unwrap();
        let address = line.trim().strip_prefix("bulkhead: listening on ").expect(&line).to_owned();
        Self { running, address, _messages: messages }
    }

    fn curl(&self, host: &Host, mock: &Mock, words: &str) -> Ran {
        host.outside(&format!(
            "curl -sS --fail-with-body --cacert {} -x {} {words}",
            mock.file("ca.pem"),
            self.address
        ))
    }

    fn exchange(&self, parts: &[&str]) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.set_nodelay(true).unwrap();
        parts.iter().for_each(|part| stream.write_all(part.as_bytes()).unwrap());
        _ = stream.read_to_string(&mut answer);
        answer
    }
}

#[test]
fn the_exported_gateway_lets_through_only_what_was_allowed() {
    let (host, mock) = (Host::new(), Mock::new());
    host.outside(&format!("bulkhead export compose --out . {}", mock.and("--allow a.test"))).ok();
    let config = Ran::of(
        host.command(installed("test-conda/bin/docker-compose")).args(["config", "--format=json"]),
    );
    let config: Value = serde_json::from_str(config.ok()).unwrap();
    let words = config["services"]["agent-gateway"]["command"].as_array().unwrap().iter();
    let words: Vec<_> =
        words.filter_map(Value::as_str).filter(|word| !word.starts_with("--listen")).collect();
    let mut proxy = Proxy::start(&host, &words.join(" "));

    proxy.curl(&host, &mock, "https://a.test/one -d body http://a.test/two").ok();
    proxy.curl(&host, &mock, "https://b.test/").fails("403");
    let refused = proxy.curl(&host, &mock, "http://b.test/");
    assert!(
        refused.stdout.contains("Bulkhead refused b.test:80")
            && refused.stdout.contains("--allow b.test"),
        "{refused:?}"
    );
    proxy.curl(&host, &mock, "https://a.test:8443/").fails("403");
    assert_eq!(mock.lines(), "POST /one, POST /two");

    proxy.running.signal(Signal::TERM);
    assert_eq!(proxy.running.wait(), Some(0));
    let events: Vec<Value> = (&mut proxy.running.stdout)
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
        .collect();
    let decided = |name: &str, allowed: bool| {
        events.iter().any(|it| it["host"] == name && it["decision"]["allowed"] == allowed)
    };
    assert!(
        decided("a.test", true) && decided("b.test", false) && !decided("b.test", true),
        "{events:?}"
    );
}

#[test]
fn a_tunnel_or_a_request_to_one_name_cannot_reach_another() {
    let (host, mock) = (Host::new(), Mock::new());
    let proxy = Proxy::start(&host, &format!("proxy {}", mock.and("--allow a.test")));
    proxy
        .curl(&host, &mock, "--connect-to b.test:443:a.test:443 https://b.test/")
        .fails("unrecognized name");
    proxy.curl(&host, &mock, "-H 'Host: b.test' http://a.test/").fails("403");
    let tunnelled = |name| {
        let request =
            format!("\r\n\r\nGET /{name} HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n\r\n");
        proxy.exchange(&["CONNECT a.te", "st:80 HTTP/1.1", &request])
    };
    assert!(tunnelled("b.test").contains("403 Forbidden"));
    assert_eq!(tunnelled("a.test").matches(" 200 ").count(), 2);
    assert!(
        proxy.exchange(&["GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"]).starts_with("HTTP/1.1 400")
    );
    assert_eq!(mock.lines(), "GET /a.test");
}

#[test]
fn an_address_needs_a_rule_and_two_hosts_can_share_a_client() {
    let (host, mock) = (Host::new(), Mock::new());
    let local = format!("127.0.0.1:{}", mock.port("http"));
    let closed = Proxy::start(&host, &format!("proxy {}", mock.and("--allow a.test,b.test")));
    closed.curl(&host, &mock, &format!("http://{local}/refused")).fails("403");
    closed.curl(&host, &mock, "http://a.test/a http://b.test/b").ok();
    Proxy::start(&host, &format!("proxy --allow {local}"))
        .curl(&host, &mock, &format!("http://{local}/allowed"))
        .ok();
    assert_eq!(mock.lines(), "GET /a, GET /b, GET /allowed");

    // A second request that crosses the close is left for the client to repeat.
    let get = |name| format!("GET http://{name}/ HTTP/1.1\r\nHost: {name}\r\n\r\n");
    let answers = closed.exchange(&[&(get("a.test") + &get("b.test"))]);
    assert!(
        answers.starts_with("HTTP/1.1 200") && answers.matches("HTTP/1.1").count() == 1,
        "{answers}"
    );
    assert_eq!(mock.lines(), "GET /");
}

#[test]
fn what_a_proxy_cannot_enforce_is_refused_and_not_exported() {
    let host = Host::new();
    let flag = policy(&host, "[[network.rule]]\nhost = 'a.test'\nmethods = ['GET']");
    Ran::of(&mut host.bulkhead(&format!("proxy {flag}")))
        .refused("cannot enforce secrets, request rules");
    let exported = Ran::of(&mut host.bulkhead(&format!("export pod {flag}")));
    assert!(
        exported.ok().contains("--deny=a.test") && exported.stderr.contains("request rules"),
        "{exported:?}"
    );
}
