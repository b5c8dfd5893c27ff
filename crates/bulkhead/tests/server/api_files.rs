//! Files and snapshots.

use serde_json::json;

use crate::rig::each_server;

#[test]
fn files_are_written_changed_in_the_shell_and_read_back() {
    each_server("", |server| {
        let sandbox = server.client("a").create(json!({}));
        let bytes: Vec<u8> = (0..3_000_000_u32).map(|it| (it % 251) as u8).collect();
        let written = sandbox.send("PUT", "/files?path=a/b%20%C3%A9/c", &bytes).ok();
        assert_eq!(
            (&written["path"], &written["size"]),
            (&json!("/home/user/a/b é/c"), &json!(3_000_000))
        );
        sandbox.sh("printf more >>'a/b é/c'; ln -s 'b é/c' a/link; mkfifo a/pipe");
        assert!(sandbox.get("/files?path=~/a/link").body == [&bytes[..], b"more"].concat());

        let listed = sandbox.get("/files/list?path=a&depth=2").ok();
        let kinds: Vec<_> =
            listed["entries"].as_array().unwrap().iter().map(|it| &it["kind"]).collect();
        assert_eq!(kinds, ["folder", "file", "link", "other"]);
        assert_eq!(sandbox.get("/files/stat?path=a/link").ok()["target"], "b é/c");
        sandbox.get("/files?path=a/pipe").fails(400, "not a regular file");
        sandbox.get("/files?path=a").fails(400, "directory");
        sandbox.get("/files?path=none").fails(404, "No such file");

        sandbox.post("/files/mkdir", json!({"path": "d/e"})).ok();
        sandbox.post("/files/move", json!({"from": "a", "to": "d/e/f/a"})).ok();
        sandbox.send("PUT", "/files?path=d/empty", "").ok();
        assert_eq!(sandbox.sh("wc -c <d/e/f/a/link; wc -c <d/empty"), "3000004\n0");
        sandbox.delete("/files?path=d").ok();
        sandbox.get("/files/stat?path=d").fails(404, "No such file");
    });
}

#[test]
fn no_path_or_link_leads_to_the_host() {
    each_server("", |server| {
        let planted = server.lab.write("planted", "the host's");
        let (planted, sandbox) = (planted.to_str().unwrap(), server.client("a").create(json!({})));
        sandbox.sh(&format!("ln -s {planted} link; ln -s /etc/passwd inner"));
        for path in [
            planted,
            &format!("../../../../..{planted}"),
            "link",
            &format!("/proc/1/root{planted}"),
        ] {
            let answer = sandbox.get(&format!("/files?path={path}"));
            assert!((400..500).contains(&answer.status), "{path}: {answer:?}");
        }
        assert!(sandbox.get("/files?path=inner").text().contains("user:"));
        sandbox.send("PUT", &format!("/files?path={planted}"), "the sandbox's").ok();
        assert_eq!(server.lab.read("planted"), "the host's");
        sandbox.send("PUT", "/files?path=/usr/bin/planted", "x").fails(403, "cannot write");
        for field in ["mounts", "workspace", "volumes", "ca", "policy"] {
            server
                .client(field)
                .post("/v1/sandboxes", json!({field: [planted]}))
                .fails(400, "unknown field");
        }
    });
}

#[test]
fn uploads_stop_at_the_disk_limit() {
    each_server("", |server| {
        let sandbox = server.client("a").create(json!({"disk_bytes": 8 << 20}));
        let upload =
            |name: &str| sandbox.send("PUT", &format!("/files?path={name}"), vec![1; 5 << 20]);
        upload("one").ok();
        upload("two").fails(409, "no space is left");
        assert!(sandbox.sh("cat one two 2>/dev/null | wc -c").parse::<u64>().unwrap() <= 8 << 20);
        sandbox.delete("/files?path=one").ok();
        upload("two").ok();
    });
}

#[test]
fn snapshots_are_restored_forked_and_kept_apart_by_tenant() {
    each_server("", |server| {
        let (client, other) = (server.client("a --max-snapshots 1"), server.client("b"));
        let sandbox = client.create(json!({"metadata": {"k": "v"}}));
        sandbox.sh("echo one >file");
        sandbox.post("/snapshots", json!({"name": "../s"})).fails(400, "not a name");
        sandbox.post("/snapshots", json!({"name": "s"})).ok();
        sandbox.post("/snapshots", json!({"name": "t"})).fails(429, "1 snapshots");
        sandbox.sh("echo two >file");
        let fork = sandbox.post("/fork", json!({})).ok();
        sandbox.post("/restore", json!({"name": "s"})).ok();
        assert_eq!(
            (sandbox.sh("cat file"), client.at(&fork).sh("cat file")),
            ("one".into(), "two".into())
        );
        assert_eq!(fork["metadata"], json!({"k": "v"}));

        other.post("/v1/sandboxes", json!({"snapshot": "s"})).fails(404, "no snapshot");
        other.delete("/v1/snapshots/s").fails(404, "no snapshot");
        assert_eq!(other.get("/v1/snapshots").ok()["snapshots"], json!([]));
        other.create(json!({})).post("/snapshots", json!({"name": "s"})).ok();
        assert_eq!(client.create(json!({"snapshot": "s"})).sh("cat file"), "one");
        client.delete("/v1/snapshots/s").ok();
        assert_eq!(server.lab.stored("snapshots"), 1);
    });
}
