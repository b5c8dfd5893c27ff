//! Drives Firefox, over WebDriver BiDi.

use serde_json::{Value, json};

use super::{BACKSPACE, Driver, News, string};
use crate::error::{Error, Result, shown};
use crate::link::{Link, command};

pub struct Bidi {
    link: Link,
    tab: String,
}

impl Bidi {
    pub fn new(mut link: Link) -> Result<Self> {
        let dialogs = json!({"unhandledPromptBehavior": {"default": "ignore", "file": "dismiss"}});
        link.call(None, "session.new", json!({"capabilities": {"alwaysMatch": dialogs}}))?;
        link.call(None, "session.subscribe", json!({"events": ["browsingContext"]}))?;
        Ok(Self { link, tab: String::new() })
    }

    fn run(&mut self, frame: &str, script: &str) -> Result<Value> {
        let target = json!({"context": frame, "sandbox": "bulkhead"});
        let params = json!({"expression": script, "target": target, "awaitPromise": false});
        let mut answer = self.link.call(None, "script.evaluate", params)?;
        match answer["exceptionDetails"]["text"].as_str() {
            Some(why) => Err(Error::Page(shown(why))),
            None => Ok(answer.pointer_mut("/result/value").map(Value::take).unwrap_or_default()),
        }
    }

    fn perform(&mut self, frame: &str, device: &str, actions: Value) -> Result<()> {
        let source = json!({"type": device, "id": device, "actions": actions});
        self.link
            .call(None, "input.performActions", json!({"context": frame, "actions": [source]}))
            .map(drop)
    }
}

impl Driver for Bidi {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn tabs(&mut self) -> Result<Vec<String>> {
        let tree = self.link.call(None, "browsingContext.getTree", json!({"maxDepth": 0}))?;
        tree["contexts"].as_array().into_iter().flatten().map(|it| string(&it["context"])).collect()
    }

    fn open_tab(&mut self) -> Result<String> {
        string(&self.link.call(None, "browsingContext.create", json!({"type": "tab"}))?["context"])
    }

    fn select(&mut self, tab: &str) -> Result<()> {
        self.tab = tab.into();
        Ok(())
    }

    fn navigate(&mut self, url: &str) -> Result<Option<bool>> {
        let params = json!({"context": self.tab, "url": url, "wait": "interactive"});
        let answer = self.link.try_call(None, "browsingContext.navigate", params);
        let began = |it: &Value| it["method"] == "browsingContext.downloadWillBegin";
        match answer {
            _ if self.link.has_heard(began) => Ok(Some(true)),
            answer => Ok(answer?.map(|_| false)),
        }
    }

    fn stop(&mut self) -> Result<()> {
        self.run(&self.tab.clone(), "window.stop()").map(drop)
    }

    fn evaluate(&mut self, frame: &str, script: &str) -> Result<String> {
        string(&self.run(frame, script)?)
    }

    fn frame_in(&mut self, frame: &str, script: &str) -> Result<String> {
        string(&self.run(frame, &format!("{script}.contentWindow"))?["context"])
    }

    fn click(&mut self, frame: &str, [x, y]: [f64; 2], _: [f64; 2]) -> Result<()> {
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!({"type": kind, "button": 0}));
        self.perform(frame, "pointer", json!([{"type": "pointerMove", "x": x, "y": y}, down, up]))
    }

    fn press(&mut self, frame: &str, keys: &str) -> Result<()> {
        let stroke = |key| {
            let key = match key {
                '\n' => '\u{e006}',
                BACKSPACE => '\u{e003}',
                key => key,
            };
            ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}))
        };
        self.perform(frame, "key", keys.chars().flat_map(stroke).collect())
    }

    fn screenshot(&mut self, size: Option<[u64; 2]>) -> Result<String> {
        let params = size.map_or(json!({"context": self.tab}), |[width, height]| {
            let clip = json!({"type": "box", "x": 0, "y": 0, "width": width, "height": height});
            json!({"context": self.tab, "origin": "document", "clip": clip})
        });
        string(&self.link.call(None, "browsingContext.captureScreenshot", params)?["data"])
    }

    fn accept_dialogs(&mut self, accept: bool) {
        self.link.reflex = Some(Box::new(move |event| {
            (event["method"] == "browsingContext.userPromptOpened").then(|| {
                let accept = accept || event["params"]["type"] == "beforeunload";
                let answer = json!({"context": event["params"]["context"], "accept": accept});
                command(None, "browsingContext.handleUserPrompt", answer)
            })
        }));
    }

    fn news(&self, event: &Value) -> Option<News> {
        let params = &event["params"];
        let is_tab = params["context"] == *self.tab;
        Some(match event["method"].as_str()?.strip_prefix("browsingContext.")? {
            "navigationStarted" if is_tab => News::Loading(true),
            "load" | "navigationFailed" | "navigationAborted" | "fragmentNavigated" if is_tab => {
                News::Loading(false)
            }
            "userPromptOpened" => News::Dialog(params["message"].as_str()?.into()),
            "downloadWillBegin" => News::Download(params["suggestedFilename"].as_str()?.into()),
            _ => return None,
        })
    }
}
