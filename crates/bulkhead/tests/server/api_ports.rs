//! Servers inside sandboxes.

use serde_json::{Value, json};

use crate::rig::{Answer, Client, Server, curl, each_server};
use crate::support::{Host, Ran, installed};

/// Answers with the request's head, on IPv6's loopback alone.
const ECHO: &str = "
import http.server, socket
class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get('content-length', 0)))
        text = f'{self.path} {len(body)} {self.client_address[1]}\\n{self.headers}'.encode()
        self.send_response(200)
        self.send_header('set-cookie', 'own=1')
        self.send_header('set-cookie', 'wide=1; Domain=localhost')
        self.send_header('content-length', len(text))
        self.end_headers()
        self.wfile.write(text)
    do_GET = do_POST
class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
server = Server(('::1', 8000), Echo)
print('on', flush=True)
server.serve_forever()";

fn serve(sandbox: &Client, program: &str) -> Value {
    sandbox.start(json!({"argv": ["/usr/bin/python3", "-c", program]})).1.expect("on");
    sandbox.get("/ports/8000").ok()
}

#[test]
fn a_port_has_its_own_origin_and_opens_only_to_its_own_token() {
    each_server("", |server| {
        let (client, other) = (server.client("a"), server.client("b"));
        let (sandbox, others) = (client.create(json!({})), other.create(json!({})));
        let (port, others) = (serve(&sandbox, ECHO), others.get("/ports/8000").ok());
        let [host, token, foreign] =
            [&port["host"], &port["token"], &others["token"]].map(|it| it.as_str().unwrap());
        let visit = |host: &str, path: &str, headers: &[&str], body: Option<&[u8]>| {
            let mut curl = curl();
            curl.args(["-H", &format!("Host: {host}")])
                .args(headers.iter().flat_map(|it| ["-H", it]));
            Answer::of(curl.arg(format!("{}{path}", server.url)), body)
        };
        let (header, cookie) =
            (format!("X-Bulkhead-Token: {token}"), format!("Cookie: a=1; bulkhead_token={token}"));
        let key = format!("Authorization: Bearer {}", client.key);

        // The API's own paths are the sandbox's here, and it sees no token.
        let seen = visit(host, "/v1/me", &[&header, &cookie, &key], Some(&[0; 2_000_000]));
        assert!(
            seen.text().starts_with("/v1/me 2000000") && seen.text().contains("a=1"),
            "{seen:?}"
        );
        assert!(!seen.text().contains(token) && !seen.text().contains(&client.key));
        assert_eq!(seen.text().matches(host).count(), 1, "some servers refuse a second Host");
        assert!(seen.head.contains("own=1") && !seen.head.contains("wide=1"));
        let first = visit(host, &format!("/page?bulkhead_token={token}&x=1"), &[], None);
        assert!(
            first.text().starts_with("/page?x=1 ")
                && first.head.contains(&format!("bulkhead_token={token};"))
        );
        visit(host, "/", &[&cookie, "Sec-Fetch-Site: same-origin"], None).ok();

        visit(host, "/", &[&cookie, "Sec-Fetch-Site: same-site"], None)
            .fails(401, "needs its token");
        visit(host, "/", &[&cookie, "Origin: http://other.localhost"], None)
            .fails(401, "needs its token");
        visit(host, "/health", &[], None).fails(401, "needs its token");
        visit(host, "/", &[&format!("X-Bulkhead-Token: {foreign}")], None)
            .fails(401, "another sandbox");
        let forged = foreign.replacen(foreign.split('.').next().unwrap(), sandbox.id(), 1);
        visit(host, "/", &[&format!("X-Bulkhead-Token: {forged}")], None)
            .fails(401, "not an access token");
        visit(&host.replace("8000-", "8001-"), "/", &[&header], None).fails(502, "nothing listens");
        Client { key: token.into(), ..sandbox.clone() }
            .get("")
            .fails(401, "not one of this server's");
        server.lab.ask("token revoke a").clean();
        visit(host, "/", &[&header], None).fails(401, "revoked");
    });
}

#[test]
fn a_websocket_passes() {
    let host = Host::new();
    let packages = host
        .outside(&format!("echo {}/lib/python*/site-packages", installed("test-venv").display()));
    let server = Server::start(
        &host,
        &format!("--mount {}:/packages --env PYTHONPATH=/packages", packages.ok()),
    );
    let echo = "
from websockets.sync.server import serve
with serve(lambda peer: [peer.send(it.upper()) for it in peer], '127.0.0.1', 8000) as server:
    print('on', flush=True)
    server.serve_forever()";
    let port = serve(&server.client("a").create(json!({})), echo);
    let talk = "
import socket, sys
from websockets.sync.client import connect
with connect(sys.argv[1].replace('http', 'ws', 1), sock=socket.create_connection(sys.argv[2].split(':'))) as peer:
    peer.send('ping')
    print(peer.recv())";
    let mut python = host.command(installed("test-venv").join("bin/python"));
    assert_eq!(
        Ran::of(python.args(["-c", talk, port["url"].as_str().unwrap(), server.address()])).ok(),
        "PING"
    );
}

#[test]
fn the_operator_can_close_public_ports_and_a_ports_token_opens_no_context() {
    for (flags, status) in [("", 200), ("--private-ports", 401)] {
        let host = Host::new();
        let server = Server::start(&host, flags);
        let client = server.client("a");
        let made = client.post("/sandboxes", json!({})).ok();
        let port = serve(&client.at(&json!({"id": made["sandboxID"]})), ECHO);
        let call = |path: &str, name: &str, value: &Value| {
            let header = format!("{name}: {}", value.as_str().unwrap());
            Answer::of(curl().args(["-H", &header, &format!("{}{path}", server.url)]), None).status
        };
        assert_eq!(call("/", "Host", &port["host"]), status);
        let tokens = [&made["trafficAccessToken"], &port["token"]];
        assert_eq!(tokens.map(|it| call("/contexts", "E2B-Traffic-Access-Token", it)), [200, 401]);
    }
}
