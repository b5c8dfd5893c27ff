//! A value goes only where it is bound, and never into the sandbox.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::geteuid;

use crate::servers::{Mock, SHELL, VALUE, ask, packages, policy, with_key};
use crate::support::{Host, Ran, Running, descendants, each_caller, eventually};

const SECRET: &str = "--secret KEY@a.test";
const CURL: &str = r#"curl -sS -H "Authorization: Bearer $KEY""#;

#[test]
fn a_handle_is_swapped_only_toward_its_host_over_tls() {
    let mock = Mock::new();
    each_caller(|host| {
        let script =
            format!("echo $KEY; {CURL} https://a.test/ http://a.test/ https://b.test/ b.test/");
        let ran = with_key(host, &mock.and(&format!("{SECRET} --allow b.test")), &script);
        let handle = ran.ok().lines().next().unwrap();
        assert!(
            handle.starts_with("sk-ant-api03-") && handle.len() == VALUE.len() && handle != VALUE
        );
        let expected = [VALUE, handle, handle, handle].map(|it| format!("Bearer {it}"));
        assert_eq!(mock.header("authorization"), expected.join(", "));
        for place in ["a.test:80", "b.test:80"] {
            let line = ran.stderr.lines().find(|line| line.contains(place)).unwrap();
            assert!(line.contains("KEY in header authorization"), "{line}");
        }

        let script = format!("KEY={handle}; {CURL} https://a.test/");
        with_key(host, &mock.and(SECRET), &script).clean();
        assert_eq!(mock.header("authorization"), expected[1], "another sandbox's handle");
    });
}

#[test]
fn a_handle_is_swapped_only_where_credentials_go() {
    let (mock, host) = (Mock::new(), Host::new());
    let file = "[secrets.KEY]\nhosts = ['a.test']\nheaders = ['X-Own']\nquery = ['key']";
    let script = r#"echo $KEY; curl -sS -o /dev/null "https://a.test/$KEY?key=$KEY&q=$KEY" \
        -H "x-api-key: $KEY" -H "x-own: a $KEY" -A $KEY -d "quoted: $KEY""#;
    let ran = with_key(&host, &mock.and(&policy(&host, file)), script);
    let (handle, request) = (ran.ok(), &mock.seen()[0]);
    assert_eq!(request["line"], format!("POST /{handle}?key={VALUE}&q={handle}"));
    assert_eq!(request["headers"]["x-api-key"], VALUE);
    assert_eq!(request["headers"]["x-own"], format!("a {VALUE}"));
    assert_eq!(request["headers"]["user-agent"], handle);
    assert_eq!(request["body"], format!("quoted: {handle}"));
    assert!(!ran.stderr.contains(VALUE) && ran.stderr.contains("KEY in header user-agent"));

    let quoting = format!(r#"{CURL} https://a.test/ -d "quoted: $KEY""#);
    assert_eq!(with_key(&host, &mock.and(SECRET), &quoting).clean(), "hello");
}

#[test]
fn an_echo_comes_back_as_the_handle() {
    // The second is shorter than its handle, and changes in a URL.
    for value in [VALUE, "made+up/7"] {
        let (mock, host) = (Mock::of("web", value), Host::new());
        let flags = mock.and(&policy(&host, "[secrets.KEY]\nhosts = 'a.test'\nquery = 'key'"));
        let mut shell = Running::of(host.sandboxed(&flags, SHELL).env("KEY", value));
        let handle = ask(&mut shell, "echo $KEY");
        for how in ["plain", "gzip", "deflate", "chunked"] {
            let echo = ask(&mut shell, &format!("{CURL} --compressed https://a.test/echo/{how}"));
            assert_eq!(echo, format!("/echo/{how} Bearer {handle}"));
            assert_eq!(mock.header("authorization"), format!("Bearer {value}"));
        }
        let head = ask(&mut shell, &format!("{CURL} -i https://a.test/echo/head"));
        assert!(
            head.contains(&format!("x-echo: Bearer {handle}")) && !head.contains("made"),
            "{head}"
        );
        let basic = "curl -sS -u me:$KEY https://a.test/echo/ | cut -d' ' -f3 | base64 -d";
        assert_eq!(ask(&mut shell, basic), format!("me:{handle}"));
        let unquote = "python3 -c 'from urllib.parse import *; print(unquote(input()))'";
        let query = format!("curl -sS https://a.test/echo/?key=$KEY | {unquote}");
        assert_eq!(ask(&mut shell, &query), format!("/echo/?key={handle}"));
        let unreadable = ask(&mut shell, &format!("{CURL} https://a.test/echo/br"));
        assert!(unreadable.starts_with("Bulkhead withheld this response"), "{unreadable}");
    }
}

#[test]
fn nothing_is_sent_to_a_server_that_cannot_be_verified() {
    let (mock, host) = (Mock::new(), Host::new());
    let run = |name: &str, server, ca: &str| {
        let pin = mock.pin(&format!("{name}:443"), server);
        let flags = format!("--secret KEY@{name} {pin} --ca {}", mock.file(ca));
        with_key(&host, &flags, &format!("{CURL} -k https://{name}/"))
    };
    run("a.test", "https", "selfsigned.pem").fails("--ca FILE");
    run("a.test", "selfsigned", "ca.pem").fails("no trusted authority");
    run("a.test", "expired", "ca.pem").fails("it has expired");
    run("c.test", "https", "ca.pem").fails("it is for another name");
    run("c.test", "selfsigned", "selfsigned.pem").fails("it is for another name");
    assert_eq!(mock.lines(), "");
    assert_eq!(run("a.test", "https", "ca.pem").clean(), "hello");
    assert_eq!(run("a.test", "selfsigned", "selfsigned.pem").clean(), "hello");
}

#[test]
fn rotation_and_revocation_reach_a_running_sandbox() {
    let mock = Mock::new();
    each_caller(|host| {
        host.outside("echo made-up-first | bulkhead secret set KEY").clean();
        let mut shell = host.start(&mock.and(SECRET), SHELL);
        let mut call = || ask(&mut shell, &format!("{CURL} https://a.test/echo/"));
        let echo = call();
        host.outside("echo made-up-second | bulkhead secret set KEY").clean();
        assert_eq!(call(), echo);
        assert_eq!(host.outside("bulkhead secret ls; grep -rl made-up ../state; :").clean(), "KEY");
        host.outside("bulkhead secret rm KEY").clean();
        assert!(call().ends_with("the secret was revoked (KEY)."));
        assert_eq!(mock.header("authorization"), "Bearer made-up-first, Bearer made-up-second");
    });
}

#[test]
fn a_budget_limits_requests_rate_and_time() {
    let (mock, host) = (Mock::new(), Host::new());
    for (budget, expected) in [
        ("requests = 2", "200 200 403 200"),
        ("rate = '1/1h'", "200 429 429 200"),
        ("expires = '1ms'", "403 403 403 200"),
        ("expires = '1h'", "200 200 200 200"),
    ] {
        let flags = mock.and(&policy(&host, &format!("[secrets.KEY]\nhosts = 'a.test'\n{budget}")));
        let call = "-o /dev/null -w '%{http_code} ' https://a.test/";
        let script = format!("for n in 1 2 3; do {CURL} {call}; done; curl -s {call}");
        assert_eq!(with_key(&host, &flags, &script).ok(), expected, "{budget}");
        assert_eq!(mock.seen().len(), expected.matches("200").count());
    }
}

#[test]
fn a_value_comes_from_a_variable_a_file_or_a_command() {
    let (mock, host) = (Mock::new(), Host::new());
    host.write("token", format!("{VALUE}\r\n"));
    for source in ["env = 'KEY'", "file = 'project/token'", "command = ['printenv', 'KEY']"] {
        let flags = mock.and(&policy(&host, &format!("[secrets.OWN]\nhosts = 'a.test'\n{source}")));
        let script =
            r#"curl -sS -H "x-api-key: $OWN" https://a.test/ $KEY; grep -c madeUp token; :"#;
        let shown = if source.starts_with("file") { "hello\n0" } else { "hello\n1" };
        assert_eq!(with_key(&host, &flags, script).clean(), shown, "{source}");
        assert_eq!(mock.header("x-api-key"), VALUE);
    }
}

#[test]
fn the_sandbox_cannot_choose_what_a_source_is() {
    let (mock, host) = (Mock::new(), Host::new());
    let with = |source: &str| policy(&host, &format!("[secrets.KEY]\nhosts = 'a.test'\n{source}"));
    let tool = host.write("../tools/fetch-key", "#!/bin/sh\necho from-outside");
    let own = host.write("bin/other", "#!/bin/sh\necho from-the-project");
    host.link("link", &tool);
    for source in [format!("command = ['sh', {own:?}]"), "file = 'project/link'".into()] {
        host.run(&with(&source), "echo ran").refused("which the sandbox can replace");
    }

    let flags = mock.and(&with("command = ['fetch-key']\nrefresh = '1ms'"));
    let path = format!("{0}/project/bin:{0}/tools:/usr/bin:/bin", host.root.display());
    let script = format!(r#"cp bin/other bin/fetch-key; {CURL} https://a.test/"#);
    Ran::of(host.sandboxed(&flags, &script).env("PATH", path)).clean();
    assert_eq!(mock.header("authorization"), "Bearer from-outside");
}

#[test]
fn a_command_is_asked_again_while_the_sandbox_runs() {
    let (mock, host) = (Mock::new(), Host::new());
    let file = host.write("../token", "made-up-first");
    let source = format!("command = ['cat', {file:?}]\nrefresh = '1ms'");
    let flags = mock.and(&policy(&host, &format!("[secrets.KEY]\nhosts = 'a.test'\n{source}")));
    let mut shell = host.start(&flags, SHELL);
    assert_eq!(ask(&mut shell, &format!("{CURL} https://a.test/")), "hello");
    host.write("../token", "made-up-second");
    assert_eq!(ask(&mut shell, &format!("{CURL} https://a.test/")), "hello");
    assert_eq!(mock.header("authorization"), "Bearer made-up-first, Bearer made-up-second");
}

#[test]
fn the_vault_takes_no_value_as_an_argument_and_survives_kills() {
    let (mock, host) = (Mock::new(), Host::new());
    for words in ["KEY made-up", "KEY=made-up"] {
        let ran = host.outside(&format!("bulkhead secret set {words}"));
        ran.refused("give the value on stdin");
        assert!(!ran.stderr.contains("made-up"));
    }
    let storm = "bulkhead secret set KEY <<<made-up-0
        for n in {1..60}; do timeout -s KILL ${n}e-3 bulkhead secret set KEY <<<made-up-$n & done
        wait; bulkhead secret ls";
    assert_eq!(host.outside(storm).ok(), "KEY");
    host.run(&mock.and(SECRET), &format!("{CURL} https://a.test/")).clean();
    let number = mock.header("authorization").replace("Bearer made-up-", "");
    assert!(number.parse::<u8>().is_ok(), "{number}");
}

#[test]
fn a_missing_or_doubled_value_stops_the_run() {
    let host = Host::new();
    host.run(SECRET, "echo ran").refused("run `bulkhead secret set KEY`, or export KEY");
    let optional = policy(&host, "[secrets.KEY]\nhosts = 'a.test'\noptional = true");
    assert_eq!(host.run(&optional, "echo ${KEY-unset}").clean(), "unset");
    let mut doubled = host.sandboxed(&format!("{SECRET} --env COPY"), "echo ran");
    let ran = Ran::of(doubled.env("KEY", VALUE).env("COPY", format!("Bearer {VALUE}")));
    ran.refused("$COPY would carry the value of the secret KEY");
    assert!(!ran.stderr.contains(VALUE));
}

#[test]
fn git_clones_and_pushes_with_a_handle_as_its_password() {
    let mock = Mock::new();
    mock.repository("private.git");
    each_caller(|host| {
        // Enough to make git send the pack in chunks.
        let script = format!(
            "git clone -q https://me:$KEY@a.test/git/private.git c && cd c &&
             head -c 3000000 /dev/urandom >f && git add f &&
             git -c user.name=me -c user.email=me@a.test commit -qm by-{} && git push -q",
            host.uid()
        );
        host.run(&mock.and("--allow a.test --env KEY=wrong"), &script)
            .fails("Authentication failed");
        with_key(host, &mock.and(SECRET), &script).ok();
        assert_eq!(mock.last_commit("private.git"), format!("by-{}", host.uid()));
    });
}

#[test]
fn aws_requests_are_signed_again() {
    let (mock, host) = (Mock::new(), Host::new());
    let program = "import boto3, botocore, requests
config = botocore.config.Config(signature_version='s3v4', s3={'addressing_style': 'path'})
s3 = boto3.client('s3', 'r', endpoint_url='https://a.test', config=config)
reply = s3.put_object(Bucket='aws', Key='a b//c+d', Body=bytes(300_000))
print(reply['ResponseMetadata']['HTTPHeaders']['x-key-id'] == s3._request_signer._credentials.access_key)
print(s3.get_object(Bucket='aws', Key='k', VersionId='a/b c')['Body'].read())
print(requests.get(s3.generate_presigned_url('get_object', {'Bucket': 'aws', 'Key': 'k'})).status_code)
bedrock = boto3.client('bedrock-runtime', 'r', endpoint_url='https://a.test/aws')
print(bedrock.invoke_model(modelId='made.up:0', body=bytes(300_000))['body'].read())";
    let names = ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_SECRET_ACCESS_KEY"];
    let values = ["AKIAMADEUPFORTESTS00", "made/up+session/token+for/tests==", VALUE];
    let run = |more: &str| {
        let flags = format!("{} --env AWS_EC2_METADATA_DISABLED=true {more}", packages());
        let mut command = host.sandboxed(&mock.and(&flags), r#"python3 -c "$0""#);
        Ran::of(command.arg(program).envs(names.into_iter().zip(values)))
    };
    let [id, token, key] = names.map(|name| format!("--secret {name}@a.test"));
    run(&format!("{id} {token} --env {}=wrong", names[2])).fails("(403)");
    mock.seen();
    assert_eq!(run(&format!("{id} {token} {key}")).clean(), "True\nb'{}'\n200\nb'{}'");
    let headers = &mock.seen()[0]["headers"];
    assert!(headers["authorization"].as_str().unwrap().contains(values[0]));
    assert_eq!(headers["x-amz-security-token"], values[1]);
}

/// Whether the part of the value that no handle shares is in a process's writable memory, which
/// has its environment too.
fn holds_value(pid: u32) -> bool {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        bytes.split(|byte| *byte == b'-').any(|word| word.starts_with(b"0123456789_zyxwvutsrq"))
    })
}

#[test]
fn the_model_sdks_stream_and_the_value_is_nowhere_inside() {
    let (mock, host) = (Mock::new(), Host::new());
    let program = "import anthropic, openai, os, requests, subprocess
ask = dict(model='m', stream=True, messages=[{'role': 'user', 'content': 'hi'}])
events = anthropic.Anthropic(base_url='https://a.test').messages.create(max_tokens=9, **ask)
print(''.join(event.delta.text for event in events))
chunks = openai.OpenAI(base_url='https://a.test/v1').chat.completions.create(**ask)
print(''.join(chunk.choices[0].delta.content for chunk in chunks))
echo = requests.get('https://a.test/echo/gzip', headers={'Authorization': os.environ['OPENAI_API_KEY']})
open('/tmp/echo', 'w').write(echo.text)
print(subprocess.getoutput('grep -rls madeUpForTests /etc /tmp /run /home /var /dev/shm . | xargs'), flush=True)
input()";
    let secrets = "--secret ANTHROPIC_API_KEY@a.test --secret OPENAI_API_KEY@a.test";
    let passed = "--env ANTHROPIC_API_KEY --env OPENAI_API_KEY --allow a.test";
    for (grant, is_inside) in [(secrets, false), (passed, true)] {
        let flags = mock.and(&format!("{} {grant}", packages()));
        let mut command = host.sandboxed(&flags, r#"exec python3 -c "$0""#);
        command.arg(program).env("ANTHROPIC_API_KEY", VALUE).env("OPENAI_API_KEY", VALUE);
        let mut running = Running::of(&mut command);
        assert_eq!([running.line(), running.line()], ["it works"; 2]);
        assert_eq!(running.line(), if is_inside { "/tmp/echo" } else { "" });
        // Only root can read the first of them, which is init.
        let inside = descendants(running.child.id()).split_off(usize::from(!geteuid().is_root()));
        assert!(!inside.is_empty());
        assert_eq!(inside.into_iter().any(holds_value), is_inside);
    }
}

#[test]
fn a_supervisor_with_secrets_cannot_be_dumped_or_read() {
    each_caller(|host| {
        for (flags, is_readable) in [("", true), (SECRET, false)] {
            let mut running = Running::of(host.sandboxed(flags, "echo up; cat").env("KEY", VALUE));
            assert_eq!(running.line(), "up");
            let read = host.outside(&format!("cat /proc/{}/environ", running.child.id()));
            assert_eq!(read.code == 0, is_readable || host.uid() == 0, "{flags}");
        }
    });
}

#[test]
fn revocation_ends_a_websocket_that_the_secret_opened() {
    let (mock, host) = (Mock::of("websocket", VALUE), Host::new());
    host.outside(&format!("echo {VALUE} | bulkhead secret set KEY")).clean();
    let program = "import os
from websockets.sync.client import connect
handle = os.environ['KEY']
with connect('wss://a.test', additional_headers={'Authorization': handle}) as socket:
    socket.send('echo'); print(socket.recv() == f'<{handle}>')
    for message in ['', 's', bytes(range(256)) * 1000]:
        socket.send(message); assert socket.recv() == message
    print(socket.ping().wait(), flush=True)
    try: socket.recv()
    except Exception as error: print(type(error).__name__)";
    let flags = format!("{} {} {} {SECRET}", packages(), mock.ca(), mock.pin("a.test:443", "wss"));
    let mut running = Running::of(host.sandboxed(&flags, r#"python3 -c "$0""#).arg(program));
    assert_eq!([running.line(), running.line()], ["True"; 2]);
    assert_eq!(mock.header("authorization"), VALUE);
    host.outside("bulkhead secret rm KEY").clean();
    eventually("it ends", || running.child.try_wait().unwrap().is_some());
    assert_eq!(running.line(), "ConnectionClosedError");
}
