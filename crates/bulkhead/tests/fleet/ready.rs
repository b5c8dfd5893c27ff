//! `GET /ready` of a server outside a fleet. `pod` has that of one inside.

use std::fs::File;

use crate::server::Client;
use crate::support::{Running, each_caller, eventually};

#[test]
fn a_server_is_not_ready_until_it_can_make_user_namespaces() {
    each_caller(|host| {
        // The limit is that of a namespace of the test's own.
        let limit = |most| format!("echo {most} >/proc/sys/user/max_user_namespaces");
        let serve = format!(
            "{}; exec 3<&0; (read -r _ <&3 && {}) & exec bulkhead serve --listen 127.0.0.1:0",
            limit(0),
            limit(9)
        );
        let log = File::create(host.path("../log")).unwrap();
        let mut unshare = host.command("unshare");
        unshare.args(["-U", "--map-user=7", "--map-group=7", "--keep-caps", "sh", "-c", &serve]);
        let mut server = Running::of(unshare.stderr(log));
        let client = Client { url: server.line().replace("listening on ", ""), key: "".into() };

        let fix = "sysctl user.max_user_namespaces";
        eventually("it says why", || client.get("/ready").text().contains(fix));
        client.get("/ready").fails(503, "user namespaces are switched off");
        client.get("/health").ok();
        eventually("its log says why", || host.read("../log").contains(fix));

        server.send("raise the limit");
        eventually("it is ready", || client.get("/ready").status == 200);
        assert_eq!(host.outside("bulkhead ls -q; ls ../state/audit | grep jsonl").stdout, "");
    });
}
