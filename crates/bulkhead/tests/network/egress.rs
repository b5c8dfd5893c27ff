//! Allowed hosts are reached with no setting, and nothing else is.

use crate::servers::{
    Mock, SHELL, VALUE, ask, every_client_gets_its_answer, packages, with_key, with_name_server,
};
use crate::support::{Host, each_caller, eventually, run_words};

#[test]
fn ordinary_clients_reach_an_allowed_host() {
    let mock = Mock::new();
    mock.repository("open.git");
    each_caller(|host| every_client_gets_its_answer(host, &mock, "--allow a.test"));
}

#[test]
fn an_unlisted_name_fails_and_the_summary_has_the_flag_that_works() {
    let mock = Mock::new();
    each_caller(|host| {
        let script = "curl -sS https://b.test/";
        for flags in ["", "--allow a.test"] {
            let (ran, report) = host.report(&mock.and(flags), script);
            ran.fails("Could not resolve host");
            ran.fails("--allow b.test");
            assert_eq!(report["denied"][0]["target"], "b.test");
        }
        host.run(&mock.and("--allow *.test --deny b.test"), script).fails("denied by the rule");
        assert_eq!(mock.lines(), "");
        assert_eq!(host.run(&mock.and("--allow b.test"), script).clean(), "hello");
        assert_eq!(mock.lines(), "GET /");
    });
}

#[test]
fn raw_tcp_works_where_the_server_speaks_first_and_other_ports_fail_at_once() {
    let mock = Mock::new();
    let program = "import socket
client = socket.create_connection(('db.test', 7000))
lines = client.makefile()
print(lines.readline(), end='')
client.sendall(bytes(5_000_000))
client.shutdown(socket.SHUT_WR)
print(lines.read(), end='')";
    each_caller(|host| {
        let pin = mock.pin("db.test:7000", "greet");
        let ran = host.python(&format!("{pin} --allow db.test:7000"), program);
        assert_eq!(ran.clean(), "ready\n5000000 bytes");
        let ran = host.python(&format!("{pin} --allow db.test"), program);
        ran.fails("ConnectionRefusedError");
        ran.fails("--allow db.test:7000");
    });
}

#[test]
fn what_a_command_sent_just_before_its_end_is_delivered() {
    let mock = Mock::new();
    let flags = format!("{} --allow db.test:7000", mock.pin("db.test:7000", "greet"));
    let script = "bash -c 'exec 3<>/dev/tcp/db.test/7000; read -u 3; head -c 900000 /dev/zero >&3'";
    Host::new().run(&flags, script).clean();
    eventually("it arrives", || {
        std::fs::read_to_string(mock.file("seen.jsonl")).unwrap().ends_with('\n')
    });
    assert_eq!(mock.lines(), "900000 bytes");
}

#[test]
fn git_clones_and_pushes_over_ssh() {
    let mock = Mock::of("ssh", VALUE);
    mock.repository("open.git");
    each_caller(|host| {
        let script = format!(
            "export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no -o LogLevel=error'
             git clone -q git@a.test:open.git c && cd c &&
             git -c user.name=me -c user.email=me@a.test commit -q --allow-empty -m by-{} && git push -q",
            host.uid()
        );
        let pin = mock.pin("a.test:22", "ssh");
        host.run(&format!("{pin} --allow a.test"), &script).fails("Connection refused");
        host.run(&format!("{pin} --allow a.test:22"), &script).ok();
        assert_eq!(mock.last_commit("open.git"), format!("by-{}", host.uid()));
    });
}

#[test]
fn a_download_arrives_whole() {
    let (mock, host) = (Mock::new(), Host::new());
    let direct = format!("curl -sS 127.0.0.1:{}/big | sha256sum", mock.port("http"));
    let expected = host.outside(&direct);
    for flags in ["--allow a.test", "--allow a.test --inspect all", "--secret KEY@a.test"] {
        for scheme in ["http", "https"] {
            let script = format!("curl -sS {scheme}://a.test/big | sha256sum");
            assert_eq!(
                with_key(&host, &mock.and(flags), &script).clean(),
                expected.ok(),
                "{flags}"
            );
        }
    }
}

#[test]
fn an_allowed_address_does_not_lead_to_another_name() {
    let mock = Mock::new();
    each_caller(|host| {
        for flags in ["--allow a.test", "--allow a.test --inspect all"] {
            let run = |script| host.run(&mock.and(flags), script);
            run("curl -sS --connect-to ::a.test: https://b.test/").fails("server name was b.test");
            run("curl -sS http://a.test:443/").fails("not TLS");
            let ran = run("curl -sS http://a.test/1 --next -H 'Host: b.test' http://a.test/2");
            let refusal = "Bulkhead refused this request to a.test:80: it is for b.test.";
            assert_eq!(ran.ok(), format!("hello\n{refusal}"));
            assert_eq!(mock.lines(), "GET /1");
        }
    });
}

#[test]
fn udp_is_refused_but_stays_usable_inside() {
    let program = "import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(('', 443))
udp.sendto(b'inside', ('127.0.0.1', 443))
print(udp.recv(9).decode())
udp.sendto(b'quic', ('a.test', 443))";
    let mock = Mock::new();
    each_caller(|host| {
        let ran = host.python(&mock.and("--allow a.test"), program);
        assert_eq!(ran.stdout, "inside\n");
        ran.fails("PermissionError");
        ran.fails("UDP is not carried");
    });
}

/// The host here is a network namespace of the test's own, with a name server and no IPv6.
#[test]
fn names_are_looked_up_only_when_dialled_and_without_ipv6() {
    let host = Host::new();
    host.write(
        "inside",
        "getent hosts unlisted.test; getent hosts only-asked.w.test >/dev/null; curl -sS x.w.test:$1",
    );
    let script = format!(
        r#"echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
        bulkhead {run} --allow "*.w.test:$port" --allow "127.0.0.0/8:$port" -- sh inside $port"#,
        run = run_words(),
    );
    let ran = with_name_server(&host, &script);
    assert_eq!(ran.ok(), "hello");
    let seen = host.read("../seen.jsonl");
    let lookups: Vec<_> = seen.lines().filter(|line| line.contains("lookup")).collect();
    assert_eq!(lookups, [r#"{"line": "lookup x.w.test"}"#]);
}

#[test]
fn a_websocket_on_port_80_works() {
    let mock = Mock::of("websocket", VALUE);
    let program = "from websockets.sync.client import connect
with connect('ws://a.test') as socket:
    socket.send('there'); print(socket.recv())";
    for more in ["", "--inspect all"] {
        let flags = format!("{} {} --allow a.test {more}", packages(), mock.pin("a.test:80", "ws"));
        assert_eq!(Host::new().python(&flags, program).clean(), "there");
    }
}

#[test]
fn connections_are_bounded_and_the_gateway_recovers() {
    let (mock, host) = (Mock::new(), Host::new());
    let program = "import resource, socket, time, urllib.request
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
place = (socket.gethostbyname('a.test'), 80)
held = [socket.create_connection(place) for _ in range(1024)]
try:
    urllib.request.urlopen('http://a.test/')
except OSError:
    print('turned away')
for one in held:
    one.shutdown(socket.SHUT_WR); one.recv(1)
print(urllib.request.urlopen('http://a.test/').status)";
    // Many desktops start programs with this soft limit.
    let script = format!("ulimit -Sn 1024; $RUN {} -- python3 ./p", mock.and("--allow a.test"));
    host.write("p", program);
    let ran = host.outside(&script);
    assert_eq!(ran.ok(), "turned away\n200");
    assert!(ran.stderr.contains("too many open connections"), "{}", ran.stderr);
}

#[test]
fn names_under_a_wildcard_are_bounded() {
    let program = "import socket
for count in range(5000):
    try: socket.gethostbyname(f'n{count}.w.test')
    except OSError: break
print(count, socket.gethostbyname('a.test').startswith('198.18.'))";
    let ran = Host::new().python("--allow *.w.test,a.test", program);
    assert_eq!(ran.ok(), "4096 True");
    assert!(ran.stderr.contains("too many names"), "{}", ran.stderr);
}

#[test]
fn reading_a_private_host_closes_the_others_and_their_open_connections() {
    let mock = Mock::new();
    let pins = mock.pin("db.test:80", "http");
    let flags =
        mock.and(&format!("{pins} --private a.test --after-private db.test --allow b.test"));
    each_caller(|host| {
        let mut shell = host.start(&flags, SHELL);
        let get = |shell: &mut _, name| ask(shell, &format!("curl -s {name} || echo closed"));
        assert_eq!(get(&mut shell, "https://b.test"), "hello");
        let hold = "(curl -sN https://b.test/events; echo ended $?) >/tmp/held 2>&1 & :";
        ask(&mut shell, hold);
        eventually("the stream is open", || ask(&mut shell, "cat /tmp/held") == "data: 1");

        assert_eq!(get(&mut shell, "https://a.test"), "hello");
        eventually("it is reset", || ask(&mut shell, "cat /tmp/held") == "data: 1 ended 56");
        let after = ["https://b.test", "b.test", "a.test", "db.test"].map(|it| get(&mut shell, it));
        assert_eq!(after, ["closed", "closed", "hello", "hello"]);
    });
}
