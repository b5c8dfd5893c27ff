//! Drives Chromium, over the DevTools protocol.

use std::collections::HashMap;

use bulkhead_plan::browser::DOWNLOADS;
use serde_json::{Value, json};

use super::{BACKSPACE, Driver, News, string};
use crate::error::{Error, Result, shown};
use crate::link::{Link, command};

pub struct Cdp {
    link: Link,
    tab: String,
    /// The session of each tab and frame that has been seen.
    sessions: HashMap<String, String>,
}

impl Cdp {
    pub fn new(mut link: Link) -> Result<Self> {
        let downloads =
            json!({"behavior": "allow", "downloadPath": DOWNLOADS, "eventsEnabled": true});
        link.send(command(None, "Browser.setDownloadBehavior", downloads))?;
        Ok(Self { link, tab: String::new(), sessions: HashMap::new() })
    }

    fn call_in(&mut self, frame: &str, method: &str, params: Value) -> Result<Value> {
        let session =
            self.sessions.get(frame).ok_or_else(|| Error::Page("the frame has gone".into()))?;
        self.link.call(Some(session), method, params)
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.call_in(&self.tab.clone(), method, params)
    }

    fn attach(&mut self, target: &str) -> Result<String> {
        let params = json!({"targetId": target, "flatten": true});
        string(&self.link.call(None, "Target.attachToTarget", params)?["sessionId"])
    }

    fn run(&mut self, frame: &str, script: &str) -> Result<Value> {
        let world = json!({"frameId": frame, "worldName": "bulkhead"});
        let world = self.call_in(frame, "Page.createIsolatedWorld", world)?;
        let params = json!({"expression": script, "contextId": world["executionContextId"]});
        let mut answer = self.call_in(frame, "Runtime.evaluate", params)?;
        match answer["exceptionDetails"]["text"].as_str() {
            Some(why) => Err(Error::Page(shown(why))),
            None => Ok(answer.get_mut("result").map(Value::take).unwrap_or_default()),
        }
    }
}

impl Driver for Cdp {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn tabs(&mut self) -> Result<Vec<String>> {
        let all = self.link.call(None, "Target.getTargets", json!({}))?;
        let all = all["targetInfos"].as_array().into_iter().flatten();
        // A page with a subtype is a prerendered one.
        let tabs = all.filter(|it| it["type"] == "page" && it.get("subtype").is_none());
        tabs.map(|it| string(&it["targetId"])).collect()
    }

    fn open_tab(&mut self) -> Result<String> {
        string(
            &self.link.call(None, "Target.createTarget", json!({"url": "about:blank"}))?["targetId"],
        )
    }

    fn select(&mut self, tab: &str) -> Result<()> {
        self.tab = tab.into();
        if !self.sessions.contains_key(tab) {
            let session = self.attach(tab)?;
            self.link.send(command(Some(&session), "Page.enable", json!({})))?;
            self.sessions.insert(tab.into(), session);
        }
        self.call("Page.bringToFront", json!({})).map(drop)
    }

    fn navigate(&mut self, url: &str) -> Result<Option<bool>> {
        let session = self.sessions.get(&self.tab).map(String::as_str);
        let answer = self.link.try_call(session, "Page.navigate", json!({"url": url}))?;
        let read = |answer: Value| match answer["errorText"].as_str() {
            _ if answer["isDownload"] == true => Ok(true),
            // The server has answered, though with an error and no page.
            None | Some("" | "net::ERR_HTTP_RESPONSE_CODE_FAILURE") => Ok(false),
            Some(why) => Err(Error::Page(shown(why))),
        };
        answer.map(read).transpose()
    }

    fn stop(&mut self) -> Result<()> {
        self.call("Page.stopLoading", json!({})).map(drop)
    }

    fn evaluate(&mut self, frame: &str, script: &str) -> Result<String> {
        string(&self.run(frame, script)?["value"])
    }

    fn frame_in(&mut self, frame: &str, script: &str) -> Result<String> {
        let element = json!({"objectId": self.run(frame, script)?["objectId"]});
        let node = &self.call_in(frame, "DOM.describeNode", element)?["node"];
        let inner = string(&node["frameId"])?;
        // One whose document is in another process is a target of its own.
        let known = self.sessions.get(&inner).filter(|it| Some(*it) != self.sessions.get(frame));
        let session = match node.get("contentDocument") {
            Some(_) => self.sessions.get(frame).cloned().unwrap_or_default(),
            None => {
                if let Some(old) = known {
                    self.link.send(command(
                        None,
                        "Target.detachFromTarget",
                        json!({"sessionId": old}),
                    ))?;
                }
                self.attach(&inner)?
            }
        };
        self.sessions.insert(inner.clone(), session);
        Ok(inner)
    }

    fn click(&mut self, _: &str, _: [f64; 2], [x, y]: [f64; 2]) -> Result<()> {
        for (kind, button) in
            [("mouseMoved", "none"), ("mousePressed", "left"), ("mouseReleased", "left")]
        {
            let event = json!({"type": kind, "x": x, "y": y, "button": button, "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event)?;
        }
        Ok(())
    }

    fn press(&mut self, _: &str, keys: &str) -> Result<()> {
        for key in keys.chars() {
            let (name, code, text) = match key {
                '\n' => ("Enter".into(), 13, "\r".into()),
                BACKSPACE => ("Backspace".into(), 8, String::new()),
                ' '..='~' => {
                    let is_plain = key.is_ascii_alphanumeric() || key == ' ';
                    let code = if is_plain { key.to_ascii_uppercase().into() } else { 0 };
                    (key.to_string(), code, key.to_string())
                }
                // No key of an English keyboard gives it.
                _ => {
                    self.call("Input.insertText", json!({"text": key}))?;
                    continue;
                }
            };
            for (kind, text) in [("keyDown", &*text), ("keyUp", "")] {
                let code: u32 = code;
                let event =
                    json!({"type": kind, "key": name, "text": text, "windowsVirtualKeyCode": code});
                self.call("Input.dispatchKeyEvent", event)?;
            }
        }
        Ok(())
    }

    fn screenshot(&mut self, size: Option<[u64; 2]>) -> Result<String> {
        let params = size.map_or(json!({}), |[width, height]| {
            let clip = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
            json!({"clip": clip, "captureBeyondViewport": true})
        });
        string(&self.call("Page.captureScreenshot", params)?["data"])
    }

    fn accept_dialogs(&mut self, accept: bool) {
        self.link.reflex = Some(Box::new(move |event| {
            (event["method"] == "Page.javascriptDialogOpening").then(|| {
                let accept = accept || event["params"]["type"] == "beforeunload";
                let session = event["sessionId"].as_str();
                command(session, "Page.handleJavaScriptDialog", json!({"accept": accept}))
            })
        }));
    }

    fn news(&self, event: &Value) -> Option<News> {
        let params = &event["params"];
        let is_tab = params["frameId"] == *self.tab;
        Some(match event["method"].as_str()? {
            "Page.frameStartedLoading" if is_tab => News::Loading(true),
            "Page.frameStoppedLoading" if is_tab => News::Loading(false),
            "Page.javascriptDialogOpening" => News::Dialog(params["message"].as_str()?.into()),
            "Browser.downloadWillBegin" => {
                News::Download(params["suggestedFilename"].as_str()?.into())
            }
            _ => return None,
        })
    }
}
