//! An inspected host behaves as it does outside.

use crate::servers::{
    Mock, SHELL, VALUE, ask, every_client_gets_its_answer, packages, peak_memory, with_key,
};
use crate::support::{Host, Ran, Running, each_caller, installed};

const INSPECTED: &str = "--allow a.test --inspect all";
const SECRET: &str = "--secret KEY@a.test";

fn python(host: &Host, flags: &str, program: &str) -> Ran {
    Ran::of(host.sandboxed(flags, r#"python3 -c "$0""#).arg(program).env("KEY", VALUE))
}

#[test]
fn ordinary_clients_trust_the_sandboxs_authority() {
    let mock = Mock::new();
    mock.repository("open.git");
    each_caller(|host| every_client_gets_its_answer(host, &mock, INSPECTED));
}

#[test]
fn so_do_strict_python_requests_go_chromium_and_openssl() {
    let (mock, host) = (Mock::new(), Host::new());
    let conda = installed("test-conda").display().to_string();
    let flags = mock.and(&format!("{INSPECTED} --profile dev {} --mount {conda}", packages()));
    host.write(
        "get.go",
        r#"package main
        import ("io"; "net/http"; "os")
        func main() {
            reply, err := http.Get("https://a.test/")
            if err != nil { panic(err) }
            io.Copy(os.Stdout, reply.Body)
        }"#,
    );
    let fetch =
        r#"from urllib.request import *; print(urlopen("https://a.test/").read().decode())"#;
    for client in [
        &format!("{conda}/bin/python3.13 -Ic '{fetch}'"),
        r#"python3 -c 'import requests; print(requests.get("https://a.test/").text)'"#,
        "go run get.go",
        "chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
         --dump-dom https://a.test/ 2>/dev/null | grep -o hello",
        "openssl s_client -connect a.test:443 </dev/null 2>/dev/null >/tmp/leaf &&
         openssl verify -x509_strict -purpose sslserver -verify_hostname a.test /tmp/leaf >&2 &&
         echo hello",
    ] {
        assert_eq!(host.run(&flags, client).ok(), "hello", "{client}");
    }
}

#[test]
fn tls_is_opened_only_where_needed_and_each_sandbox_has_its_own_authority() {
    let (mock, host) = (Mock::new(), Host::new());
    let script = "for name in a b; do
        openssl s_client -connect $name.test:443 </dev/null 2>/dev/null | grep ^issuer | sed 's/.*= *//'
        done; grep -rl 'PRIVATE KEY' /etc/bulkhead; sha256sum </etc/bulkhead/ca-added.pem";
    let runs =
        [(); 2].map(|()| with_key(&host, &mock.and(&format!("{SECRET} --allow b.test")), script));
    let [first, second] = runs.each_ref().map(|ran| ran.clean().rsplit_once('\n').unwrap());
    assert_eq!(first.0, "Bulkhead sandbox authority\nmock ca");
    assert_ne!(first.1, second.1);
}

#[test]
fn events_arrive_as_they_are_sent_and_an_abort_is_an_error() {
    // The server sends nothing more until the client has had the event before.
    let program = "import http.client, urllib.request
def gate(): urllib.request.urlopen('https://a.test/gate')
for how in ['whole', 'bare', 'close', 'reset']:
    reply, text = urllib.request.urlopen(f'https://a.test/events/{how}'), b''
    try:
        while piece := reply.read1():
            text += piece
            if piece.strip().endswith(b'1') or how == 'reset': gate()
        end = 'end'
    except (OSError, http.client.IncompleteRead):
        end = 'error'
    print(text.count(b'data'), end)";
    let (mock, host) = (Mock::new(), Host::new());
    for flags in ["--allow a.test", INSPECTED, SECRET] {
        let ran = python(&host, &mock.and(&format!("{flags} --timeout 60s")), program);
        assert_eq!(ran.clean(), "2 end\n2 end\n2 error\n2 error", "{flags}");
    }
}

#[test]
fn the_less_usual_parts_of_http_1_work() {
    let (mock, host) = (Mock::new(), Host::new());
    let mut shell = Running::of(host.sandboxed(&mock.and(SECRET), SHELL).env("KEY", VALUE));
    for (arguments, expected) in [
        ("https://a.test/unframed https://a.test/", "up to the end hello"),
        ("-0 https://a.test/", "hello"),
        ("-I -w '%header{content-length}' -o /dev/null https://a.test/", "6"),
        ("-w '%{num_connects} ' https://a.test/ https://a.test/", "hello 1 hello 0"),
        ("-H 'Expect: 100-continue' -d four https://a.test/sink", "4"),
        ("-H 'Transfer-Encoding: chunked' -d four https://a.test/sink", "4"),
        ("--tls-max 1.2 https://a.test/", "hello"),
        ("--http2 http://a.test/", "hello"),
    ] {
        assert_eq!(ask(&mut shell, &format!("curl -sS {arguments}")), expected, "{arguments}");
    }
}

#[test]
fn http_2_streams_both_ways_and_an_abort_is_an_error() {
    let (mock, host) = (Mock::new().with_http2(), Host::new());
    let flags = format!("{} {} {SECRET}", mock.ca(), mock.pin("a.test:443", "http2"));
    let mut shell = Running::of(host.sandboxed(&flags, SHELL).env("KEY", VALUE));
    let handle = ask(&mut shell, "echo $KEY");
    let many =
        r#"curl -sSZ -H "Authorization: $KEY" "https://a.test/[1-300]" 2>/dev/null | uniq -c"#;
    assert_eq!(ask(&mut shell, many), format!("300 {handle}"));
    assert_eq!(mock.header("authorization"), [VALUE; 300].join(", "));
    let mirror = "head -c 30000000 /dev/urandom >/tmp/f; curl -sST /tmp/f https://a.test/mirror | cmp - /tmp/f; echo $?";
    assert_eq!(ask(&mut shell, mirror), "0");
    for how in ["error", "cancel", "session"] {
        let answer = ask(&mut shell, &format!("curl -s https://a.test/abort/{how} || echo failed"));
        assert_eq!(answer, "first failed", "{how}");
    }
    mock.seen();
    let other = ask(&mut shell, "curl -sS -H 'Host: b.test' https://a.test/");
    assert_eq!(other, "Bulkhead refused GET / on a.test:443: it is for b.test.");
    assert_eq!(mock.lines(), "");
}

#[test]
fn grpc_works_with_its_credential_and_trailers() {
    let (mock, host) = (Mock::of("grpc", VALUE), Host::new());
    // Each message is sent only once the one before it has come back.
    let program = "import grpc, os, queue
handle = os.environ['KEY']
chat = grpc.secure_channel('a.test:443', grpc.ssl_channel_credentials()).stream_stream('/mock/Chat')
login, outbox = [('authorization', f'Bearer {handle}')], queue.Queue()
call = chat(iter(outbox.get, None), metadata=login)
for message in [b'sk-ant-', b'', bytes(3_000_000)]:
    outbox.put(message); assert next(call) == message
outbox.put(b'echo'); outbox.put(None)
print(list(call) == [handle.encode()], call.trailing_metadata()[0].value == login[0][1])
for metadata in [login, []]:
    try: list(chat(iter([b'fail']), metadata=metadata))
    except grpc.RpcError as error: print(error.code().name, error.details().replace(handle, 'HANDLE'))";
    let pin = mock.pin("a.test:443", "grpc");
    let flags = format!("{} {} {pin} {SECRET} --timeout 60s", packages(), mock.ca());
    let expected = "True True\nDATA_LOSS lost HANDLE\nUNAUTHENTICATED who?";
    assert_eq!(python(&host, &flags, program).ok(), expected);
}

#[test]
fn a_large_upload_passes_in_bounded_memory() {
    let (mock, host) = (Mock::new(), Host::new());
    let mut shell = Running::of(host.sandboxed(&mock.and(SECRET), SHELL).env("KEY", VALUE));
    assert_eq!(ask(&mut shell, "curl -sS https://a.test/"), "hello");
    let before = peak_memory(&shell);
    let upload = "truncate -s 128M f; curl -sST f https://a.test/sink";
    assert_eq!(ask(&mut shell, upload), (128 << 20).to_string());
    assert!(peak_memory(&shell) < before + (8 << 20));
}
