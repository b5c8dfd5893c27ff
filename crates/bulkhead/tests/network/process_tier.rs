//! The gateway, from a sandbox that has no network namespace.

use crate::servers::{Mock, VALUE};
use crate::support::{Host, Ran, each_caller};

fn bare(host: &Host, flags: &str, script: &str) -> Ran {
    let words = format!("run --tier process --profile dev {flags} -- sh -c");
    Ran::of(host.bulkhead(&words).arg(script).env("KEY", VALUE))
}

#[test]
fn clients_reach_an_allowed_host_with_no_setting_and_no_other() {
    let mock = Mock::new();
    mock.repository("open.git");
    each_caller(|host| {
        host.write(
            "Get.java",
            r#"class Get { public static void main(String[] all) throws Exception {
                new java.net.URL("https://a.test/").openStream().transferTo(System.out); } }"#,
        );
        let flags = mock.and("--secret KEY@a.test");
        for client in [
            "env | grep -i proxy; curl -sS http://a.test/",
            r#"python3 -c 'from urllib.request import *; print(urlopen("https://a.test/").read().decode())'"#,
            r#"node -e 'fetch("https://a.test/").then(r => r.text()).then(console.log)'"#,
            "java Get.java",
            "git clone -q https://a.test/git/open.git ~/c && git -C ~/c log --format=tformat:hello",
        ] {
            assert_eq!(bare(host, &flags, client).ok(), "hello", "{client}");
        }
        mock.seen();
        let ran = bare(
            host,
            &flags,
            r#"echo $KEY; curl -sS -H "x-api-key: $KEY" https://a.test/ https://b.test/"#,
        );
        ran.fails("--allow b.test");
        assert!(!ran.stdout.contains(VALUE));
        assert_eq!(mock.header("x-api-key"), VALUE);
    });
}
