//! One tab, driven the same way in either engine.

mod bidi;
mod cdp;
mod elements;

use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bulkhead_plan::browser::Engine;
use serde_json::Value;
pub use url::Url;

use crate::Link;
use crate::error::{Error, Result, shown};

/// How long a page may go on loading before it is taken as it is.
const LOAD: Duration = Duration::from_secs(30);
/// How long after an action a navigation still counts as its result.
const QUIET: Duration = Duration::from_millis(200);
const MAX_NOTES: usize = 20;
const TEXT: &str =
    "(document.body?.innerText ?? document.documentElement?.textContent ?? '').toWellFormed()";

/// What differs between the two protocols. Tabs and frames go by the browser's own ids.
trait Driver: Send {
    fn link(&mut self) -> &mut Link;
    fn tabs(&mut self) -> Result<Vec<String>>;
    fn open_tab(&mut self) -> Result<String>;
    /// Makes `tab` the one that the rest acts on.
    fn select(&mut self, tab: &str) -> Result<()>;
    /// Returns once the server has answered, and says whether that was with a download.
    /// `None` is a server that takes too long.
    fn navigate(&mut self, url: &str) -> Result<Option<bool>>;
    /// Gives up on what the tab is loading.
    fn stop(&mut self) -> Result<()>;
    /// The string that `script` gives, in a world that the page's own scripts cannot reach.
    fn evaluate(&mut self, frame: &str, script: &str) -> Result<String>;
    /// The frame inside the element that `script` gives.
    fn frame_in(&mut self, frame: &str, script: &str) -> Result<String>;
    /// The point is given both in the frame and in the tab.
    fn click(&mut self, frame: &str, in_frame: [f64; 2], in_tab: [f64; 2]) -> Result<()>;
    /// A line end is the Enter key, and [`BACKSPACE`] that key.
    fn press(&mut self, frame: &str, keys: &str) -> Result<()>;
    /// A PNG in base64: of the window, or of this much of the document.
    fn screenshot(&mut self, size: Option<[u64; 2]>) -> Result<String>;
    /// How dialogs are answered from now on.
    fn accept_dialogs(&mut self, accept: bool);
    fn news(&self, event: &Value) -> Option<News>;
}

const BACKSPACE: char = '\u{8}';

enum News {
    /// Whether the tab is now on its way to another document.
    Loading(bool),
    Dialog(String),
    Download(String),
}

/// One tab of a browser: the first, or the last that an action has opened.
pub struct Page {
    driver: Box<dyn Driver>,
    /// The last one is acted on.
    tabs: Vec<String>,
    /// Whether a new tab is taken for the result of an action, and not for a page's own pop-up.
    has_acted: bool,
    is_loading: bool,
    notes: Vec<String>,
    elements: elements::Elements,
}

/// Reads what a user or a model gave as a web address. One with no scheme gets HTTPS.
pub fn address(text: &str) -> Result<Url> {
    let text = text.trim();
    // In `example.com:8443`, what comes before the colon is no scheme.
    let has_scheme = text.split_once(':').is_some_and(|(start, rest)| {
        start.bytes().all(|byte| byte.is_ascii_alphabetic()) && !rest.starts_with(char::is_numeric)
    });
    let url = Url::parse(&format!("{}{text}", if has_scheme { "" } else { "https://" })).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        Error::Refused(format!(
            "`{}` is not a web address; write one like https://example.com/",
            shown(text)
        ))
    })
}

impl Page {
    /// The longest side that a browser can draw in one piece, in pixels.
    pub const TALLEST: u32 = 16_384;

    /// Takes over a browser that has just started.
    pub fn new(link: Link) -> Result<Self> {
        let driver: Box<dyn Driver> = match link.engine {
            Engine::Chromium => Box::new(cdp::Cdp::new(link)?),
            _ => Box::new(bidi::Bidi::new(link)?),
        };
        let (tabs, has_acted, is_loading, notes, elements) = Default::default();
        let mut page = Self { driver, tabs, has_acted, is_loading, notes, elements };
        page.driver.accept_dialogs(false);
        page.follow_tabs().map(|_| page)
    }

    /// The way to its browser.
    pub fn link(&mut self) -> &mut Link {
        self.driver.link()
    }

    /// Loads `url`, follows it until it has come to rest, and lets it go on for `wait`.
    /// Says whether it is a page, and not a download.
    pub fn navigate(&mut self, url: &Url, wait: Duration) -> Result<bool> {
        self.has_acted = false;
        self.follow_tabs()?;
        let failed = |why: &str| Error::Page(format!("cannot load {}: {why}", shown(url.as_str())));
        let is_download = match self.driver.navigate(url.as_str()) {
            Ok(Some(is_download)) => is_download,
            Ok(None) => return self.driver.stop().and(Err(failed("its server does not answer"))),
            Err(Error::Page(why)) => return Err(failed(&why)),
            Err(other) => return Err(other),
        };
        self.settle(Duration::ZERO)?;
        if is_download || !wait.is_zero() {
            self.settle(wait.max(QUIET))?;
        }
        Ok(!is_download)
    }

    /// Its text as it is laid out, without what is hidden.
    pub fn text(&mut self) -> Result<String> {
        self.read(TEXT)
    }

    /// Its host, if that has answered with 403, as the gateway does for what it refuses.
    pub fn forbidding_host(&mut self) -> Result<Option<String>> {
        let status = "performance.getEntriesByType('navigation')[0]?.responseStatus";
        let host = self.read(&format!("{status} === 403 ? location.hostname : ''"))?;
        Ok(Some(host).filter(|it| !it.is_empty()))
    }

    /// A PNG of the window, or with `whole` of up to that many pixels a side of the document.
    pub fn screenshot(&mut self, whole: Option<u32>) -> Result<Vec<u8>> {
        self.settle(Duration::ZERO)?;
        let size = "JSON.stringify([document.documentElement.scrollWidth, \
                    Math.max(innerHeight, document.documentElement.scrollHeight)])";
        let size = whole.map(|_| self.read(size)).transpose()?;
        let size = size.and_then(|it| serde_json::from_str::<[u64; 2]>(&it).ok());
        let size = size.zip(whole).map(|(it, most)| it.map(|side| side.min(most.into()).max(1)));
        let encoded = self.driver.screenshot(size)?;
        let png = BASE64_STANDARD.decode(encoded).ok().filter(|it| it.starts_with(b"\x89PNG"));
        png.ok_or_else(|| Error::Page("the browser's screenshot is not a PNG".into()))
    }

    /// What has happened besides, since the last call: dialogs, downloads and new tabs.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    fn tab(&self) -> String {
        self.tabs.last().cloned().unwrap_or_default()
    }

    /// Evaluates in the tab. A document that is replaced meanwhile fails that, so it is tried again.
    fn read(&mut self, script: &str) -> Result<String> {
        for _ in 0..3 {
            match self.driver.evaluate(&self.tab(), script) {
                Err(Error::Page(_)) => self.settle(QUIET)?,
                result => return result,
            }
        }
        self.driver.evaluate(&self.tab(), script)
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES {
            self.notes.push(note);
        }
    }

    /// Listens for at least `least`, and then until the tab has loaded.
    fn settle(&mut self, least: Duration) -> Result<()> {
        let (start, mut pause) = (Instant::now(), least);
        loop {
            self.listen(pause)?;
            let is_new = self.follow_tabs()?;
            self.listen(if is_new { QUIET } else { Duration::ZERO })?;
            if !self.is_loading {
                match self.driver.evaluate(&self.tab(), "document.readyState") {
                    Ok(state) if state == "complete" => return Ok(()),
                    Ok(_) | Err(Error::Page(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            if start.elapsed() > least.saturating_add(LOAD) {
                self.is_loading = false;
                self.note(format!("the page was still loading after {} s", LOAD.as_secs()));
                return self.driver.stop();
            }
            pause = Duration::from_millis(10).max((start.elapsed() / 20).min(QUIET));
        }
    }

    fn listen(&mut self, time: Duration) -> Result<()> {
        let deadline = Instant::now() + time;
        while let Some(event) = self.driver.link().event(deadline)? {
            match self.driver.news(&event) {
                Some(News::Loading(is_loading)) => self.is_loading = is_loading,
                Some(News::Dialog(text)) => self.note(format!("a dialog said: {}", shown(text))),
                Some(News::Download(name)) => {
                    self.is_loading = false;
                    self.note(format!("a download began: {}", shown(name)));
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Goes to a tab that has opened, or back from one that has closed. Says whether it did.
    fn follow_tabs(&mut self) -> Result<bool> {
        let (before, mut open) = (self.tab(), self.driver.tabs()?);
        if open.is_empty() {
            open.push(self.driver.open_tab()?);
        }
        self.tabs.retain(|tab| open.contains(tab));
        open.retain(|tab| !self.tabs.contains(tab));
        let at = if self.has_acted { self.tabs.len() } else { 0 };
        self.tabs.splice(at..at, open);
        if self.tab() == before {
            return Ok(false);
        }
        if !before.is_empty() {
            self.note("this is another tab".into());
        }
        self.is_loading = false;
        self.driver.select(&self.tab()).map(|()| true)
    }
}

/// A string in a browser's answer.
fn string(value: &Value) -> Result<String> {
    value.as_str().map(Into::into).ok_or_else(|| Error::Page("the page gave no answer".into()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_web_addresses_are_taken() {
        let read = |text| super::address(text).map(String::from).ok();
        for (text, url) in [
            (" example.com ", "https://example.com/"),
            ("example.com:8443/a?b=c:d", "https://example.com:8443/a?b=c:d"),
            ("example.com/wiki/Talk:A", "https://example.com/wiki/Talk:A"),
            ("a.test/?to=http://b.test", "https://a.test/?to=http://b.test"),
            ("HTTP://Example.com", "http://example.com/"),
        ] {
            assert_eq!(read(text).as_deref(), Some(url));
        }
        for text in
            ["", "file:///etc/passwd", "javascript:alert(1)", "chrome://version", "http://", "a b"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
