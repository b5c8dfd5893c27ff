//! What the clients of a server, a browser and a desktop send.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::{Component, Path};
use std::sync::LazyLock;

use bulkhead_browser::{Files, fuzzing};
use bulkhead_plan::{Plan, Profile};
use bytes::BytesMut;
use hyper::header::{HeaderName, HeaderValue};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use crate::borrowed::frames::take_message;
use crate::borrowed::geometry::{Point, View};
use crate::borrowed::keys;
use crate::borrowed::pass::{PASS, take_pass};
use crate::{arrived, holds, step, texts};

/// A Connect stream has the same messages however it is cut.
pub fn connect(input: &[u8]) -> Option<()> {
    let read = |step: usize| {
        let (mut buffer, mut messages) = (BytesMut::new(), Vec::new());
        for piece in input.chunks(step) {
            buffer.extend(piece);
            while let Some(message) = take_message(&mut buffer).ok()? {
                messages.push(message);
            }
        }
        Some((messages, buffer))
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(step(input)));
    whole?.0.first().map(drop)
}

/// A URL and lines of headers. No form of the pass is left for the sandbox.
pub fn port_pass(input: &[u8]) -> Option<()> {
    let (mut lines, mut request) = (input.split(|byte| *byte == b'\n'), hyper::Request::new(()));
    *request.uri_mut() = lines.next()?.try_into().ok()?;
    for line in lines {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        let value = HeaderValue::from_bytes(&value[1..]).ok()?;
        request.headers_mut().append(HeaderName::from_bytes(name).ok()?, value);
    }
    let (pass, _) = take_pass(&mut request, Some("80-x.localhost")).ok()?;
    let cookies = request.headers().get_all("cookie").iter().map(HeaderValue::as_bytes);
    let pairs = cookies.flat_map(|line| line.split(|byte| *byte == b';'));
    let items = request.uri().query().unwrap_or_default().split('&').map(str::as_bytes);
    let start = format!("{PASS}=");
    assert!(pairs.chain(items).all(|pair| !pair.trim_ascii().starts_with(start.as_bytes())));
    assert!(!request.headers().contains_key("x-bulkhead-token"));
    pass.map(drop)
}

/// A request at a browser's door. None gets in without the secret, or from a web page.
pub fn door(input: &[u8]) -> Option<()> {
    let (socket, _client) = arrived(input);
    fuzzing::welcomes(&OwnedFd::from(socket).into(), "0123abcd").then_some(())?;
    let input = input.to_ascii_lowercase();
    let ends = ["\n\r\n", "\n\n"].map(|end| crate::find(input.trim_ascii_start(), end));
    let head = &input.trim_ascii_start()[..ends.into_iter().flatten().min().unwrap()];
    assert!(holds(head, " /0123abcd") && !holds(head, "\norigin:"));
    Some(())
}

/// A client's commands and the browser's messages, in turn. The browser gets whole commands, which
/// name no file outside the grants.
pub fn browser(input: &[u8]) -> Option<()> {
    static CLIENT: LazyLock<[TcpStream; 2]> = LazyLock::new(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        theirs.set_nonblocking(true).unwrap();
        [listener.accept().unwrap().0, theirs]
    });
    let messages = texts(input)?;
    for message in messages.iter().filter(|it| serde_json::from_str::<Value>(it).is_ok()) {
        serde_json::from_str::<Value>(&fuzzing::mended(message)).unwrap();
    }
    let mut pipe = File::from(memfd_create("browser", MemfdFlags::CLOEXEC).unwrap());
    let (client, files) = (CLIENT[0].try_clone().unwrap(), Files::of(&Plan::new(Profile::Agent)));
    fuzzing::route(files, client, pipe.try_clone().unwrap(), &messages).unwrap();
    _ = (&CLIENT[1]).read_to_end(&mut Vec::new());

    let mut sent = String::new();
    pipe.rewind().and_then(|()| pipe.read_to_string(&mut sent)).unwrap();
    for text in sent.split_terminator('\0') {
        serde_json::from_str::<serde::de::IgnoredAny>(text).unwrap();
        let command: Value = serde_json::from_str(text).unwrap_or_default();
        let (method, params) = (command["method"].as_str(), &command["params"]);
        assert_ne!(method, Some("Target.sendMessageToTarget"));
        if method == Some("Browser.setDownloadBehavior") {
            assert_eq!(params["downloadPath"], "/downloads");
        }
        let files = params["files"].as_array().filter(|_| method == Some("DOM.setFileInputFiles"));
        for file in files.into_iter().flatten().map(|it| Path::new(it.as_str().unwrap())) {
            let climbs = file.components().any(|part| part == Component::ParentDir);
            assert!(file.starts_with("/downloads") && !climbs);
        }
    }
    (!sent.is_empty()).then_some(())
}

/// In JSON: a screen, a model's keys and corners, and a driver's reply. Each place is on the screen.
pub fn desktop(input: &[u8]) -> Option<()> {
    let (screen, names, corners, reply): (_, String, [f64; 4], Result<Point, String>) =
        serde_json::from_slice(input).ok()?;
    let view = View::of(screen);
    let within = |place: Point, size: Point| place[0] < size[0] && place[1] < size[1];
    assert!(view.to_screen([corners[0], corners[1]]).is_none_or(|it| within(it, view.screen)));
    assert!(within(view.to_shown(reply.unwrap_or_default()), view.shown));
    if let Some((region, shown)) = view.zoom(corners) {
        for axis in [0, 1] {
            assert!(region.size[axis] > 0 && (1..=view.shown[axis]).contains(&shown[axis]));
            assert!(region.corner[axis] + region.size[axis] <= view.screen[axis]);
        }
    }
    let combinations = keys::sequence(&names).ok()?;
    assert!(combinations.iter().all(|keys| (1..=8).contains(&keys.len())));
    Some(())
}
