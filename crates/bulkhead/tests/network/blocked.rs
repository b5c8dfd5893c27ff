//! A browser that is sent to a refused host is told so, and the host hears nothing.

use crate::servers::{Mock, SHELL, ask, with_name_server};
use crate::support::{Host, Ran, each_caller, installed, run_words};

const BROWSE: &str = "curl -sS -H 'Accept: text/html'";

#[test]
fn a_page_names_the_host_and_the_flag_and_other_requests_fail() {
    let mock = Mock::new();
    each_caller(|host| {
        let flags = mock.and("--blocked-pages --name task --deny no.test --allow a.test");
        let mut shell = host.start(&flags, SHELL);
        for (arguments, title, reason) in [
            ("https://b.test/path", "b.test<", "<code>--allow b.test</code>"),
            ("-d form 'http://b.test/<script>'", "b.test<", "<code>--allow b.test</code>"),
            ("https://a.test:8443/", "a.test:8443<", "<code>--allow a.test:8443</code>"),
            ("https://no.test/", "no.test<", "denied by the rule <code>no.test</code>"),
        ] {
            let page = ask(&mut shell, &format!("{BROWSE} -w %{{http_code}} {arguments}"));
            assert!(page.contains(&format!("Bulkhead blocked {title}")), "{page}");
            assert!(
                page.contains(reason) && page.ends_with("403") && !page.contains("script"),
                "{page}"
            );
        }
        assert!(ask(&mut shell, "curl -sS https://b.test/").starts_with("curl: ("));
        assert_eq!(mock.lines(), "");

        let log = host.outside("bulkhead audit show task --denied");
        let has = |kind, text| log.clean().lines().any(|it| it.contains(kind) && it.contains(text));
        assert!(has("lookup", "b.test") && has("connect", "b.test:443"), "{}", log.stdout);
        assert!(has("request", "GET /path"), "{}", log.stdout);

        host.outside("bulkhead rules task --allow b.test").ok();
        assert_eq!(ask(&mut shell, &format!("{BROWSE} https://b.test/")), "hello");
        assert_eq!(mock.lines(), "GET /");
    });
}

#[test]
fn the_summary_is_the_same_with_and_without_pages_and_learning_works() {
    let (mock, host) = (Mock::new(), Host::new());
    let script = format!("{BROWSE} https://b.test/");
    let (without, plain) = host.report(&mock.and("--allow a.test"), &script);
    without.fails("Could not resolve host");
    let (with, paged) = host.report(&mock.and("--allow a.test --blocked-pages"), &script);
    assert!(with.ok().contains("Bulkhead blocked"));
    assert_eq!(
        (&paged["denied"], &paged["denied"][0]["flag"]),
        (&plain["denied"], &"--allow b.test".into())
    );

    let learned =
        host.outside(&format!("bulkhead learn {} -- {script}", mock.and("--blocked-pages")));
    assert_eq!(learned.ok(), "hello");
    assert!(host.read("bulkhead.toml").contains("b.test:443"));
}

#[test]
fn a_blocked_name_is_not_looked_up_and_a_blocked_address_is_not_dialled() {
    let host = Host::new();
    host.write(
        "inside",
        format!("for host in unlisted.test:$1 x.w.test:$1 192.0.2.7:81; do {BROWSE} $host; done"),
    );
    // The address is this namespace's own, and leads to a server of the test's.
    let script = format!(
        r#"ip address add 192.0.2.7 dev lo
        exec 3< <(exec {python} -um http.server -b 192.0.2.7 81 2>/dev/null); trap "kill $!" EXIT; read -r _ <&3
        for more in "" "--allow 192.0.2.7:81"; do
          bulkhead {run} --blocked-pages --allow "*.w.test:$port" --allow "127.0.0.0/8:$port" $more -- \
            sh inside $port | grep -oP '<h1>\K[^<:]*|^hello'
        done"#,
        python = installed("test-venv").join("bin/python").display(),
        run = run_words(),
    );
    let ran = with_name_server(&host, &script);
    let named = "Bulkhead blocked unlisted.test\nhello";
    assert_eq!(
        ran.ok(),
        format!("{named}\nBulkhead blocked 192.0.2.7\n{named}\nDirectory listing for /")
    );
    let seen = host.read("../seen.jsonl");
    assert!(seen.contains("lookup x.w.test") && !seen.contains("unlisted"), "{seen}");
}

#[test]
fn chromium_and_firefox_show_the_page() {
    let (mock, host) = (Mock::new(), Host::new());
    for engine in ["chromium", "firefox"] {
        for scheme in ["https", "http"] {
            let words = format!(
                "browser text --engine {engine} {} {scheme}://b.test/",
                mock.and("--allow a.test")
            );
            let ran = Ran::of(&mut host.bulkhead(&words));
            let text = &ran.stdout;
            assert!(
                text.contains("Bulkhead blocked b.test") && text.contains("--allow b.test"),
                "{ran:?}"
            );
        }
    }
    assert_eq!(mock.lines(), "");
}
