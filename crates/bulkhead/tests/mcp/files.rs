//! The editor and file transfer.

use std::fs;
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::client::Client;
use crate::support::lab::each_lab;

const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

#[test]
fn the_editor_takes_anthropics_input_and_damages_nothing() {
    each_lab(|lab| {
        lab.write("dos.txt", "\u{feff}one\r\ntwo\r\nthree\r\n");
        lab.write("run.sh", "#!/bin/sh\necho old\n");
        lab.link("link.sh", "run.sh");
        lab.write("pixel.png", BASE64_STANDARD.decode(PIXEL).unwrap());
        lab.write("long.txt", "line\n".repeat(9000));
        lab.write("data.bin", "\0\u{1}");
        let mut client = Client::stdio(lab, "");
        let mut edit = |command: &str, path: &str, mut input: Value| {
            (input["command"], input["path"]) = (command.into(), path.into());
            client.call("str_replace_based_edit_tool", input)
        };

        edit("create", "src/new.py", json!({"file_text": "a\nb\nb\n"})).ok();
        assert_eq!(fs::metadata(lab.path("src/new.py")).unwrap().uid(), lab.uid());
        edit("str_replace", "src/new.py", json!({"old_str": "b", "new_str": "c"}))
            .fails("lines 2, 3");
        edit("str_replace", "src/new.py", json!({"old_str": "z"})).fails("not in the file");
        edit("str_replace", "src/new.py", json!({"old_str": "a\nb\n"})).ok();
        edit("insert", "src/new.py", json!({"insert_line": 0, "insert_text": "top\n"})).ok();
        edit("insert", "src/new.py", json!({"insert_line": 2, "new_str": "end"})).ok();
        edit("insert", "src/new.py", json!({"insert_line": 9, "new_str": "x"})).fails("0 to 3");
        assert_eq!(lab.read("src/new.py"), "top\nb\nend\n");

        edit("str_replace", "dos.txt", json!({"old_str": "one\ntwo", "new_str": "1\n2"})).ok();
        edit("insert", "dos.txt", json!({"insert_line": 0, "insert_text": "0"})).ok();
        assert_eq!(lab.read("dos.txt"), "\u{feff}0\r\n1\r\n2\r\nthree\r\n");
        let range = |first, last| json!({"view_range": [first, last]});
        assert_eq!(edit("view", "dos.txt", range(1, 2)).ok(), "     1\t0\n     2\t1");
        assert_eq!(edit("view", "dos.txt", range(4, -1)).ok(), "     4\tthree");
        edit("view", "dos.txt", range(5, 6)).fails("from 1 to 4");

        assert_eq!(edit("view", "pixel.png", json!({})).0["content"][0]["data"], PIXEL);
        assert!(edit("view", "long.txt", json!({})).ok().ends_with(", 9000]]"));
        assert!(edit("view", ".", json!({})).ok().contains("src/new.py"));
        edit("view", "data.bin", json!({})).fails("binary");
        edit("view", "/dev/zero", json!({})).fails("not a regular file");
        edit("view", "absent", json!({})).fails("No such file");
        edit("create", "src", json!({"file_text": ""})).fails("directory");
        edit("undo_edit", "dos.txt", json!({})).fails("str_replace");

        edit("str_replace", "link.sh", json!({"old_str": "old", "new_str": "new"})).ok();
        assert_eq!(client.sh("./run.sh; readlink link.sh").ok(), "new\nrun.sh");
    });
}

#[test]
fn files_travel_in_the_call_and_a_path_is_always_the_sandboxs() {
    each_lab(|lab| {
        let outside = lab.write("../home/key", "planted");
        lab.link("link", &outside);
        lab.write(".env", "planted");
        lab.write("open", "planted");
        let mut client = Client::stdio(lab, "--hide .env --disk 8M");
        let download = |client: &mut Client, input| -> Value {
            serde_json::from_str(client.call("download_file", input).ok()).unwrap()
        };

        let bytes: Vec<u8> = (0..400_000_u32).map(|number| number as u8).collect();
        for part in bytes.chunks(150_000) {
            let content = BASE64_STANDARD.encode(part) + "\r\n";
            let input = json!({"path": "~/in/data", "content": content, "encoding": "base64", "append": true});
            client.call("upload_file", input).ok();
        }
        assert_eq!(client.sh("wc -c <~/in/data").ok(), "400000");
        let (mut back, mut offset) = (Vec::new(), json!(0));
        while !offset.is_null() {
            let part =
                download(&mut client, json!({"path": "/home/user/in/data", "offset": offset}));
            back.extend(BASE64_STANDARD.decode(part["content"].as_str().unwrap()).unwrap());
            offset = part["next_offset"].clone();
        }
        assert!(back == bytes);
        client.call("upload_file", json!({"path": "text", "content": "aé"})).ok();
        let part = download(&mut client, json!({"path": "text", "length": 2}));
        assert_eq!((&part["content"], &part["next_offset"]), (&json!("a"), &json!(1)));
        let bad = json!({"path": "text", "content": "!", "encoding": "base64"});
        client.call("upload_file", bad).fails("not base64");
        assert_eq!(lab.read("text"), "aé");

        assert_eq!(download(&mut client, json!({"path": "open"}))["content"], "planted");
        for path in [outside.to_str().unwrap(), "link", "../home/key", ".env"] {
            for (tool, command) in [("download_file", ""), ("text_editor", "view")] {
                let said = client.call(tool, json!({"command": command, "path": path}));
                assert!(!said.0.to_string().contains("planted"), "{path}: {said:?}");
            }
            client.call("upload_file", json!({"path": path, "content": "changed"}));
        }
        assert_eq!((&*lab.read("../home/key"), &*lab.read(".env")), ("planted", "planted"));
        client
            .call("upload_file", json!({"path": "/usr/new", "content": ""}))
            .fails("cannot write");

        let mut fill = |name| {
            client.call("upload_file", json!({"path": name, "content": "x".repeat(5 << 20)}))
        };
        fill("~/first").ok();
        fill("~/second").fails("disk limit");
    });
}
