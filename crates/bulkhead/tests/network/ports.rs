//! `--publish` and `--host-port`.

use std::net::{TcpListener, TcpStream};

use crate::servers::{Mock, free_port};
use crate::support::each_caller;

#[test]
fn two_sandboxes_publish_the_same_port_also_from_ipv6_loopback() {
    each_caller(|host| {
        let servers = [("four", "127.0.0.1"), ("six", "::1")].map(|(name, address)| {
            host.write(&format!("{name}/index.html"), name);
            let port = free_port();
            let script =
                format!("exec python3 -um http.server -b {address} -d {name} 80 2>/dev/null");
            let mut server = host.start(&format!("--publish {port}:80"), &script);
            assert!(server.line().starts_with("Serving"));
            (name, port, server)
        });
        for (name, port, _) in &servers {
            assert_eq!(host.outside(&format!("curl -sS localhost:{port}")).ok(), *name);
        }
    });
}

#[test]
fn a_server_inside_is_not_reachable_unless_published() {
    each_caller(|host| {
        let port = free_port();
        let mut server = host.start("", &format!("exec python3 -um http.server {port}"));
        assert!(server.line().starts_with("Serving"));
        assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
    });
}

#[test]
fn a_busy_port_stops_the_run() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let flag = format!("--publish {}:80", busy.local_addr().unwrap().port());
    each_caller(|host| host.run(&flag, "echo ran").refused("choose another host port"));
}

#[test]
fn only_the_granted_host_port_answers() {
    let (granted, other) = (Mock::new(), Mock::new());
    let (port, other_port) = (granted.port("http"), other.port("http"));
    each_caller(|host| {
        for flag in [format!("--host-port {port}"), format!("--allow localhost:{port}")] {
            let script =
                format!("curl -sS localhost:{port} 127.0.0.1:{port} localhost:{other_port}");
            let ran = host.run(&flag, &script);
            ran.fails("connect to server");
            assert_eq!(ran.stdout, "hello\nhello\n");
        }
        host.run("", &format!("curl -sS localhost:{port}")).fails("connect to server");
        assert_eq!(other.lines(), "");
    });
}
