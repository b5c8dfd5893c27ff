//! The gateway logs in to real PostgreSQL and Redis servers for their real clients.

use std::fs;
use std::net::TcpStream;

use rustix::process::{Signal, geteuid};

use crate::servers::{Mock, SHELL, VALUE, ask, free_port, policy, with_key};
use crate::support::{Host, Running, each_caller, eventually};

const NOBODY: u32 = 65534;

struct Server {
    running: Running,
    port: u16,
    /// Leads `db.test` there, and trusts its certificate.
    flags: String,
    _homes: (Host, Mock),
}

impl Server {
    /// Runs `script` with `$PORT`, in a folder that has `good.pem` and `good.key`.
    fn start(script: &str, dialled: u16) -> Self {
        // PostgreSQL refuses root, and wants a user with a name.
        let (mock, home) = (Mock::new(), Host::of(geteuid().is_root().then_some(NOBODY)));
        for name in ["good.pem", "good.key"] {
            home.write(name, fs::read(mock.file(name)).unwrap());
        }
        let port = free_port();
        let mut command = home.command("bash");
        command.args(["-ec", script]).env("PORT", port.to_string()).env("VALUE", VALUE);
        let running = Running::of(&mut command);
        eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let flags = format!("{} --resolve db.test:{dialled}=127.0.0.1:{port}", mock.ca());
        Self { running, port, flags, _homes: (home, mock) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.running.signal(Signal::INT);
        self.running.wait();
    }
}

/// Each user logs in by the method that it is named for.
const POSTGRES: &str = r#"PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH; chmod 600 good.key
    initdb -N -A trust data >/dev/null
    postgres --single -D data postgres &>/dev/null <<<"create user scram password '$VALUE'; \
        create user plain password '$VALUE'; create user trusted; \
        set password_encryption = md5; create user md5 password '$VALUE'"
    printf 'host all %s 127.0.0.1/32 %s\n' scram scram-sha-256 md5 md5 plain password trusted trust \
        >data/pg_hba.conf
    exec postgres -D data -h 127.0.0.1 -p $PORT -k '' -l 2>log \
        -c ssl_cert_file=$PWD/good.pem -c ssl_key_file=$PWD/good.key"#;

fn psql(options: &str, query: &str) -> String {
    format!(r#"PGPASSWORD=$KEY psql -w "host=db.test dbname=postgres {options}" -Atc "{query}""#)
}

#[test]
fn psql_logs_in_with_a_handle() {
    let server = Server::start(POSTGRES, 5432);
    let flags = format!("{} --secret KEY@db.test:5432", server.flags);
    let who = |options: &str| psql(options, "select user");
    eventually("it is up", || with_key(&Host::new(), &flags, &who("user=trusted")).code == 0);
    each_caller(|host| {
        let run = |script: &str| with_key(host, &flags, script);
        for user in ["scram", "md5", "plain", "trusted"] {
            assert_eq!(run(&who(&format!("user={user}"))).clean(), user);
        }
        let verified = who("user=scram sslmode=verify-full sslrootcert=$SSL_CERT_FILE");
        assert_eq!(run(&verified).clean(), "scram");
        let rows = psql("user=scram", "select generate_series(1, 200000)");
        assert_eq!(run(&format!("{rows} | wc -l")).clean(), "200000");
        let sleep =
            psql("user=scram", "select pg_sleep(99)").replace("psql", "timeout -s INT 3 psql");
        run(&sleep).fails("canceling statement due to user request");
        run(&format!("KEY=wrong; {}", who("user=scram"))).fails("password authentication failed");

        let plain = who("user=scram sslmode=disable");
        run(&plain).fails("Bulkhead refused to send KEY: the login is not over TLS");
        let file = policy(host, "[secrets.KEY]\ndatabase_tls = false");
        assert_eq!(with_key(host, &format!("{flags} {file}"), &plain).clean(), "scram");
    });
    let untrusting = &flags[flags.find("--resolve").unwrap()..];
    with_key(&Host::new(), untrusting, &who("user=plain")).fails("cannot be verified");
}

const REDIS: &str = r#"exec redis-server --bind 127.0.0.1 --save '' --logfile log --requirepass $VALUE \
    --user me on ">$VALUE" '~*' +@all"#;
const REDIS_TLS: &str = "--port 0 --tls-port $PORT --tls-auth-clients no \
    --tls-cert-file good.pem --tls-key-file good.key";

#[test]
fn redis_cli_logs_in_with_a_handle_and_cannot_read_the_value_back() {
    let server = Server::start(&format!("{REDIS} {REDIS_TLS}"), 6379);
    let flags = format!("{} --secret KEY@db.test:6379", server.flags);
    each_caller(|host| {
        let mut shell = Running::of(host.sandboxed(&flags, SHELL).env("KEY", VALUE));
        let handle = ask(&mut shell, "echo $KEY");
        let mut cli = |rest: &str| {
            ask(&mut shell, &format!("redis-cli -h db.test --tls --no-auth-warning {rest}"))
        };
        assert!(cli("ping").starts_with("NOAUTH"));
        assert_eq!(cli("-a $KEY ping"), "PONG");
        assert_eq!(cli("--user me --pass $KEY acl whoami"), "me");
        assert!(cli("hello 3 auth me $KEY").contains("proto 3"));
        assert_eq!(cli("-a $KEY config get requirepass"), format!("requirepass {handle}"));
        assert_eq!(cli("-a $KEY set k $KEY"), "OK");
        assert_eq!(cli("-a $KEY getrange k 13 30"), handle[13..=30]);
        assert_eq!(cli("-a $KEY -x set big </usr/bin/git"), "OK");
        assert_eq!(cli("-a $KEY get big | head -c -1 | cmp - /usr/bin/git; echo $?"), "0");
    });
}

#[test]
fn a_login_without_tls_needs_the_policys_word_and_ends_with_the_secret() {
    let (server, host) = (Server::start(&format!("{REDIS} --port $PORT"), 6379), Host::new());
    host.outside(&format!("echo {VALUE} | bulkhead secret set KEY")).clean();
    let flags = format!("{} --secret KEY@db.test:6379", server.flags);
    let cli = "REDISCLI_AUTH=$KEY redis-cli -h db.test";
    let refused = host.run(&flags, &format!("{cli} ping 2>&1"));
    assert!(
        refused.stdout.contains("the login is not over TLS") && !refused.stdout.contains("PONG")
    );

    let file = policy(&host, "[secrets.KEY]\ndatabase_tls = false");
    let mut running =
        host.start(&format!("{flags} {file}"), &format!("{cli} ping; {cli} blpop k 0"));
    assert_eq!(running.line(), "PONG");
    let log = format!("redis-cli -p {} --no-auth-warning -a {VALUE} info", server.port);
    eventually("it waits", || host.outside(&log).stdout.contains("blocked_clients:1"));
    host.outside("bulkhead secret rm KEY").clean();
    assert_eq!(running.wait(), Some(1));
}
