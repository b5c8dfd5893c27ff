//! The `run_code` tool.

use serde_json::json;

use crate::client::Client;
use crate::servers::packages;
use crate::support::Host;
use crate::support::lab::Lab;

#[test]
fn code_keeps_its_variables_and_its_figures_are_images() {
    let host = Host::new();
    let lab = Lab(&host);
    let mut client = Client::stdio(&lab, &packages());
    let mut python = |code: &str| client.call("run_code", json!({"code": code}));
    assert_eq!(python("x = 6; print('a', end=''); x * 7").ok(), "a\n42");
    python("1 / 0").fails("ZeroDivisionError");
    assert!(python("print('x' * 9_000_000)").ok().contains("output cut"));
    python("open('made', 'w').write('by code')").ok();
    let figure = python("import matplotlib.pyplot as p; p.plot([1, x]); print('drawn'); p.show()");
    let image = &figure.0["content"][1];
    assert!(figure.ok().ends_with("drawn") && image["mimeType"] == "image/png", "{figure:?}");
    assert!(image["data"].as_str().unwrap().starts_with("iVBOR"));
    assert_eq!(client.sh("cat made").ok(), "by code");

    client.call("run_code", json!({"code": "while True: pass", "timeout": 0.5})).fails("timed out");
    let endless = "print('yes', file=open('/tmp/started', 'w'), flush=True)\nwhile True: pass";
    client.cancel("run_code", json!({"code": endless}));
    let mut run = |input| client.call("run_code", input);
    assert_eq!(run(json!({"code": "x"})).ok(), "6");
    run(json!({"code": "x", "context": "other"})).fails("NameError");
    assert_eq!(run(json!({"code": "[1, 2].length", "language": "JavaScript"})).ok(), "2");
    run(json!({"code": "1", "language": "cobol"})).fails("the languages are");
    run(json!({"code": "x", "restart": true})).fails("NameError");
    run(json!({"code": "import os; os._exit(4)"})).fails("its variables are gone");
    assert_eq!(run(json!({"code": "1 + 1"})).ok(), "2");
}
