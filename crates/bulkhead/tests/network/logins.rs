//! A sandbox is logged in to a site, and has none of its cookies.

use std::process::Command;

use crate::servers::{Mock, SHELL, VALUE, ask, packages, policy};
use crate::support::lab::Lab;
use crate::support::{Host, Ran, each_caller, eventually, installed};

const LOGIN: &str = "--login work@a.test";
const SESSION: &str = "made-up-session-0123";
const HIDDEN: &str = "xxxxxxxxxxxxxxxxxxxx";

/// Stores the login `work`, from a `cookies.txt` with `|` for its tabs.
fn import(host: &Host, lines: &str) {
    host.write("../cookies.txt", lines.replace('|', "\t"));
    Ran::of(&mut host.bulkhead("login import work ../cookies.txt")).ok();
}

fn log_in(host: &Host) {
    import(host, &format!("#HttpOnly_a.test|FALSE|/|TRUE|0|id|{SESSION}"));
}

/// Whether any of the caller's state holds `text` as it is.
fn is_in_state(host: &Host, text: &str) -> bool {
    Ran::of(Command::new("grep").args(["-rqF", text]).arg(host.path("../state"))).code == 0
}

#[test]
fn cookies_go_only_to_their_site_over_tls_and_nothing_inside_has_them() {
    let mock = Mock::new();
    each_caller(|host| {
        import(
            host,
            &format!(
                "a.test|FALSE|/|TRUE|0|id|{SESSION}\na.test|FALSE|/cookies/admin|TRUE|0|role|boss\n\
                 b.test|FALSE|/|TRUE|0|other|1"
            ),
        );
        let script = "curl -sS https://a.test/cookies https://a.test/cookies/admin \
            http://a.test/cookies https://b.test/cookies
            curl -sS -b 'id=forged; theme=dark' https://a.test/cookies";
        let ran = host.run(&mock.and(&format!("{LOGIN} --allow b.test --name task")), script);
        let own = format!("id={HIDDEN}");
        assert_eq!(ran.clean(), format!("{own}\nrole=boss; {own}\nnone\nnone\n{own}; theme=dark"));
        let id = format!("id={SESSION}");
        assert_eq!(mock.header("cookie"), format!("{id}, role=boss; {id}, -, -, {id}; theme=dark"));

        let log = host.outside("bulkhead audit show task");
        assert_eq!(log.clean().matches("with the login work").count(), 3, "{}", log.stdout);
        assert!(is_in_state(host, "/cookies/admin") && !is_in_state(host, SESSION));

        host.run(&mock.and("--allow a.test"), "curl -sS https://a.test/cookies").clean();
        assert_eq!(mock.header("cookie"), "-");
    });
}

#[test]
fn a_host_of_the_cookies_domain_gets_them_only_if_it_is_bound() {
    let (mock, host) = (Mock::new(), Host::new());
    import(&host, &format!(".w.test|TRUE|/|TRUE|0|id|{SESSION}"));
    let pins = ["x", "y"].map(|name| mock.pin(&format!("{name}.w.test:443"), "https")).join(" ");
    for (hosts, second) in [("x.w.test", "-".into()), ("*.w.test", format!("id={SESSION}"))] {
        let flags =
            format!("{} {pins} --inspect all --allow y.w.test --login work@{hosts}", mock.ca());
        host.run(&flags, "curl -sS https://x.w.test/ https://y.w.test/").clean();
        assert_eq!(mock.header("cookie"), format!("id={SESSION}, {second}"));
    }
}

#[test]
fn what_the_site_sets_is_kept_for_the_next_task_and_never_shown() {
    let (mock, host) = (Mock::new(), Host::new());
    log_in(&host);
    let set = |flags: &str, scheme: &str, line: &str| {
        let script = format!("curl -sSiG {scheme}://a.test/cookies --data-urlencode 'set={line}'");
        host.run(&mock.and(flags), &script).clean().contains("set-cookie")
    };
    let sent = || {
        mock.seen();
        host.run(&mock.and(LOGIN), "curl -sS https://a.test/").clean();
        mock.header("cookie")
    };
    assert!(set("--allow a.test", "https", "id=control"));
    assert!(!set(LOGIN, "https", "id=second"));
    assert!(!set(LOGIN, "https", "more=1; Max-Age=600"));
    assert!(!set(LOGIN, "https", "foreign=1; Domain=b.test"));
    assert_eq!(sent(), "id=second; more=1");

    // Anyone on the way could have set this one, so it stays the client's own affair.
    assert!(set(LOGIN, "http", "id=planted"));
    let unsaved = policy(&host, "[logins.work]\nhosts = 'a.test'\nsave = false");
    let script = "curl -sS 'https://a.test/cookies?set=id=own' https://a.test/cookies";
    assert!(host.run(&mock.and(&unsaved), script).clean().ends_with("id=own; more=1"));
    assert!(!set(LOGIN, "https", "more=; Max-Age=0"));
    assert_eq!(sent(), "id=second");
}

#[test]
fn running_sandboxes_share_a_login_until_it_is_removed() {
    let (mock, host) = (Mock::new(), Host::new());
    log_in(&host);
    let mut shells = [(); 2].map(|()| host.start(&mock.and(LOGIN), SHELL));
    for (shell, own) in shells.iter_mut().zip(["a", "b"]) {
        shell.send(&format!("curl -s 'https://a.test/cookies?set={own}[1-5]=1' >/dev/null"));
    }
    shells.iter_mut().for_each(|shell| assert_eq!(shell.line(), ""));
    for shell in &mut shells {
        assert_eq!(ask(shell, "curl -sS https://a.test/cookies").split("; ").count(), 11);
    }
    host.outside("echo id=anew | bulkhead login import work --site a.test").ok();
    assert_eq!(ask(&mut shells[0], "curl -sS https://a.test/cookies"), "id=anew");

    host.outside("bulkhead login rm work").clean();
    mock.seen();
    assert!(ask(&mut shells[0], "curl -sS https://a.test/").contains("revoked (the login work)"));
    assert_eq!(mock.lines(), "");
    host.run(&mock.and(LOGIN), "true").refused("bulkhead login import work FILE");
}

#[test]
fn http_2_and_websockets_are_logged_in_too() {
    let (mock, host) = (Mock::of("websocket", VALUE).with_http2(), Host::new());
    log_in(&host);
    let flags = format!("{} {} {LOGIN}", mock.ca(), mock.pin("a.test:443", "http2"));
    let ran = host.run(&flags, &format!("curl -sSi -b own=1 https://a.test/cookies/id={VALUE}"));
    assert!(ran.clean().starts_with("HTTP/2 200") && !ran.stdout.contains("cookie"));
    assert!(ran.stdout.ends_with(&format!("id={HIDDEN}; own=1\n")), "{}", ran.stdout);
    assert_eq!(mock.header("cookie"), format!("id={SESSION}; own=1"));

    host.write(
        "talk.py",
        "from websockets.sync.client import connect
with connect('wss://a.test', origin='https://b.test'): pass
with connect('wss://a.test', origin='https://a.test') as socket:
    socket.send('echo')
    print(socket.recv(), socket.response.headers.get('set-cookie'), flush=True)
    try: socket.recv()
    except Exception: print('closed')",
    );
    let flags = format!("{} {} {} {LOGIN}", packages(), mock.ca(), mock.pin("a.test:443", "wss"));
    let mut running = host.start(&flags, "python3 talk.py 2>/dev/null");
    assert_eq!(running.line(), format!("<{}> None", "x".repeat(VALUE.len())));
    assert_eq!(mock.header("cookie"), format!("-, id={VALUE}"));
    assert!(host.outside("bulkhead login ls work").clean().contains("socket"));
    host.outside("bulkhead login rm work").clean();
    assert_eq!(running.line(), "closed");
}

#[test]
fn in_a_browser_scripts_see_only_readable_cookies_and_other_sites_cannot_ride_along() {
    let (mock, host) = (Mock::new(), Host::new());
    import(
        &host,
        &format!("a.test|FALSE|/|TRUE|0|id|{SESSION}\na.test|FALSE|/|TRUE|0|csrf|made-up-token"),
    );
    let own = policy(&host, "[logins.work]\nhosts = 'a.test'\nreadable = 'csrf'");
    host.write(
        "visit.py",
        r#"import os
from urllib.parse import urlencode
def page(host, text, **more): return f"https://{host}/cookies?" + urlencode({"page": f"<body>{text}", **more})
last = page("a.test", "<script>fetch('/own').then(() => fetch('/seen?' + document.cookie))</script>",
            set="strict=1; SameSite=Strict")
first = page("b.test", f"<img src=https://a.test/image><script>onload = () => location = '{last}'</script>")
os.execvp("chromium", "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --remote-debugging-port=0".split() + [first])"#,
    );
    let flags = mock.and(&format!("{own} --profile browser --allow b.test"));
    let _browser = host.start(&flags, "exec python3 visit.py 2>/dev/null");
    eventually("the page reports", || {
        std::fs::read_to_string(mock.file("seen.jsonl")).unwrap().contains("GET /seen")
    });
    let seen = mock.seen();
    let cookies = |start: &str| {
        let mut own = seen.iter().filter(|it| it["headers"]["host"] == "a.test");
        let found = own.find(|it| it["line"].as_str().unwrap().starts_with(start));
        found.unwrap_or_else(|| panic!("no {start} in {seen:?}"))["headers"]["cookie"].as_str()
    };
    let login = format!("id={SESSION}; csrf=made-up-token");
    assert_eq!(cookies("GET /image"), None);
    assert_eq!(cookies("GET /cookies"), Some(&*login));
    assert_eq!(cookies("GET /own"), Some(&*format!("{login}; strict=1")));
    assert!(seen.iter().any(|it| it["line"] == "GET /seen?csrf=made-up-token"), "{seen:?}");
}

#[test]
fn the_commands_show_no_value_and_a_bad_file_changes_nothing() {
    let host = Host::new();
    log_in(&host);
    host.write("bad.txt", format!("a.test\tTRUE\t{SESSION}"));
    let refused = host.outside("bulkhead login import work bad.txt");
    refused.refused("line 1 is not a cookie");
    let misplaced = host.outside(&format!("bulkhead login import work id={SESSION}"));
    misplaced.refused("on stdin");
    let listed = host.outside(
        "for words in ls 'ls --json' 'ls work' 'ls work --json'; do bulkhead login $words; done",
    );
    assert_eq!(listed.clean().matches("a.test").count(), 4, "{}", listed.stdout);
    assert!(![refused.stderr, misplaced.stderr, listed.stdout].concat().contains(SESSION));
    assert_eq!(host.outside("bulkhead secret ls").clean(), "");

    for (flags, problem) in [
        ("--login work", "NAME@HOST"),
        ("--login ../work@a.test", "is not a name"),
        ("--login work@a.test:80", "only over TLS"),
        ("--login work@*.w.test --login home@x.w.test", "already has the login work"),
    ] {
        host.run(flags, "true").refused(problem);
    }
}

#[test]
fn a_login_of_version_1_opens_and_a_later_one_is_refused() {
    let (mock, host) = (Mock::new(), Host::new());
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/logins-v1");
    Ran::of(Command::new("cp").args(["-rT", stored]).arg(host.path("../state"))).clean();
    host.run(&mock.and("--login old@a.test"), "curl -sS https://a.test/app").clean();
    assert_eq!(mock.header("cookie"), "wide=1; id=made-up-cookie-of-version-1");

    host.write("../state/vault/old.login", b"bulkhead-login\x02");
    host.run("--login old@a.test", "true").refused("a newer Bulkhead wrote it");
}

#[test]
fn no_login_passes_to_a_sibling_a_sub_agent_or_a_run_that_learns() {
    let (mock, host) = (Mock::new(), Host::new());
    log_in(&host);
    let flags = mock.and(&format!("{LOGIN} --tool run_code --tool subagents"));
    let script = r#"get='curl -sS https://a.test/'; $get
        bulkhead code --lang bash --allow a.test -c "$get"
        bulkhead run --allow a.test -- $get
        bulkhead run --login work@a.test -- $get"#;
    host.run(&flags, script).fails("`logins` cannot be set from inside");
    host.outside(&format!("bulkhead learn {} -- curl -sS https://a.test/", mock.and(LOGIN))).ok();
    assert_eq!(mock.header("cookie"), format!("id={SESSION}, -, -, -"));
}

#[test]
fn a_browser_sandbox_is_logged_in_and_cdp_shows_no_cookie() {
    let (mock, host) = (Mock::new(), Host::new());
    log_in(&host);
    let page = "https://a.test/cookies?set=more=1&page=<body><script>document.write([document.cookie.length])</script>";
    let mut text = host.bulkhead(&format!("browser text --engine firefox {}", mock.and(LOGIN)));
    assert_eq!(Ran::of(text.arg(page)).ok(), format!("id={HIDDEN}0"));

    let script = "require(process.argv[1]).chromium.connectOverCDP(process.argv[2]).then(async browser => {
        const [context] = browser.contexts(), page = await context.newPage();
        await page.goto(process.argv[3]);
        console.log(await page.innerText('body'), (await context.cookies()).map(it => it.name).join());
        process.exit();
    })";
    let lab = Lab(&host);
    for (name, flags, seen) in [
        ("in", LOGIN, format!("id={HIDDEN}; more=10")),
        ("out", "--allow a.test", "none6 more".into()),
    ] {
        let address = lab.ask(&format!("browser start --name {name} {}", mock.and(flags)));
        let mut node = Command::new(installed("test-conda/bin/node"));
        node.args(["-e", script]).arg(installed("test-node/node_modules/playwright-core"));
        assert_eq!(Ran::of(node.args([address.ok(), page])).ok(), seen);
        lab.ask(&format!("rm {name}")).ok();
    }
}
