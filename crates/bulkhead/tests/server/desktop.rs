//! Computer use and logins, through the API.

use std::process::Command;

use serde_json::json;

use crate::rig::{Server, each_server};
use crate::support::{Host, Ran, eventually, installed};

#[test]
fn a_scripted_model_types_into_a_window_and_the_saved_file_has_the_text() {
    each_server("", |server| {
        let sandbox = server.client("model").create(json!({"screen": "1920x1080"}));
        sandbox.get("/screen").fails(404, "no desktop");

        let mut model = Command::new(installed("test-venv").join("bin/python"));
        model.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/desktop.py"));
        Ran::of(model.env_clear().args([&sandbox.url, &sandbox.key])).ok();
        assert_eq!(sandbox.get("/files?path=/tmp/note.txt").text(), "Grüße, 世界 & \"all\"\n");

        eventually("the screen shows", || sandbox.get("/screen").status == 200);
        let shown = sandbox.get("/screen");
        assert!(shown.head.contains("image/png") && shown.body.starts_with(b"\x89PNG"));
        let narrow = server.client("narrow --tenant model --tool bash");
        sandbox.by(&narrow).get("/screen").fails(403, "not granted");
        sandbox.by(&server.client("stranger")).get("/screen").fails(404, "no_sandbox");
    });
}

#[test]
fn a_client_gets_only_the_logins_of_its_ceiling() {
    let host = Host::new();
    host.outside(
        "for name in shared own; do echo id=1 | bulkhead login import $name --site a.test; done",
    )
    .ok();
    let server = Server::start(&host, "--login shared@a.test");
    let (plain, special) = (server.client("plain"), server.client("special --login own@a.test"));
    for (client, has, lacks) in [(&plain, "shared", "own"), (&special, "own", "shared")] {
        let logins = |wish| client.post("/v1/sandboxes", wish).ok()["grants"]["logins"].clone();
        assert_eq!([logins(json!({})), logins(json!({"logins": []}))], [json!([has]), json!([])]);
        client.post("/v1/sandboxes", json!({"logins": [lacks]})).fails(403, "has no login");
    }
}
