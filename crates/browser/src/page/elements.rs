//! A page's accessibility tree as text, and actions on the elements that it names.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{BACKSPACE, Page, QUIET};
use crate::error::{Error, Result, shown};

const SCRIPT: &str = include_str!("elements.js");
const MAX_FRAMES: usize = 32;
const MAX_BYTES: usize = 2 << 20;
const MAX_TYPED_CHARS: usize = 10_000;

/// The way to a frame's document.
#[derive(Clone, Default)]
struct Frame {
    id: String,
    /// The frames around it from the tab down, each with the element that holds the next.
    holders: Vec<(String, u64)>,
}

/// The last snapshot's elements. A number is never used twice, so a stale one acts on nothing.
#[derive(Default)]
pub struct Elements {
    last: u64,
    frames: Vec<Frame>,
    frame_of: BTreeMap<u64, usize>,
}

#[derive(Deserialize)]
struct Line {
    depth: u8,
    text: String,
    number: Option<u32>,
    is_frame: bool,
}

impl Page {
    /// Its address and title, and its accessibility tree. An element that can be acted on has a
    /// reference such as `e7`.
    pub fn snapshot(&mut self) -> Result<String> {
        self.settle(Duration::ZERO)?;
        let mut text = self.read("`URL: ${location.href}\\nTitle: ${document.title}\\n`")?;
        self.elements = Elements { last: self.elements.last, ..Elements::default() };
        self.describe(Frame { id: self.tab(), holders: Vec::new() }, 0, &mut text).map(|()| text)
    }

    fn describe(&mut self, frame: Frame, depth: usize, out: &mut String) -> Result<()> {
        let lines: Vec<Line> = self.ask(&frame.id, "describe", json!([self.elements.last]))?;
        let index = self.elements.frames.len();
        self.elements.frames.push(frame.clone());
        let numbers = lines.iter().filter_map(|line| line.number.map(u64::from));
        self.elements.frame_of.extend(numbers.clone().map(|number| (number, index)));
        self.elements.last = numbers.fold(self.elements.last, u64::max);
        for line in lines {
            if out.len() > MAX_BYTES {
                out.push_str("- (the rest is left out)\n");
                break;
            }
            let depth = depth + usize::from(line.depth);
            let reference = line.number.map(|it| format!(" [ref=e{it}]")).unwrap_or_default();
            _ = writeln!(out, "{}- {}{reference}", "  ".repeat(depth), line.text);
            if let Some(number) = line.number.filter(|_| line.is_frame)
                && self.elements.frames.len() < MAX_FRAMES
            {
                let mut holders = frame.holders.clone();
                holders.push((frame.id.clone(), number.into()));
                let inner = self.driver.frame_in(&frame.id, &format!("bulkhead.element({number})"));
                match inner.and_then(|id| self.describe(Frame { id, holders }, depth + 1, out)) {
                    // A frame that is loading or has crashed leaves the rest usable.
                    Err(Error::Page(_)) => {}
                    described => described?,
                }
            }
        }
        Ok(())
    }

    /// Clicks an element with the mouse. A dialog that this opens is dismissed, or accepted.
    pub fn click(&mut self, reference: &str, accept_dialog: bool) -> Result<()> {
        let (frame, number) = self.find(reference)?;
        // An option has no place on the page until its list is open, and that list is no part of it.
        if self.ask(&frame.id, "choose", json!([number]))? {
            return self.settle(QUIET);
        }
        self.ask::<bool>(&frame.id, "reveal", json!([number]))?;
        if !frame.holders.is_empty() {
            // A frame in another process scrolls those around it a moment later.
            self.listen(QUIET)?;
        }
        let in_frame: [f64; 2] = self.ask(&frame.id, "middle", json!([number]))?;
        let mut point = in_frame;
        for (outer, holder) in frame.holders.iter().rev() {
            point = self.ask(outer, "through", json!([holder, point]))?;
        }
        self.driver.accept_dialogs(accept_dialog);
        let clicked =
            self.driver.click(&frame.id, in_frame, point).and_then(|()| self.settle(QUIET));
        self.driver.accept_dialogs(false);
        clicked
    }

    /// Types `text` in place of what a field holds, and then Enter if it is to `submit`.
    pub fn type_in(&mut self, reference: &str, text: &str, submit: bool) -> Result<()> {
        if text.chars().count() > MAX_TYPED_CHARS {
            return Err(Error::Refused(format!(
                "at most {MAX_TYPED_CHARS} characters can be typed"
            )));
        }
        let (frame, number) = self.find(reference)?;
        let text = text.replace("\r\n", "\n");
        let keys = match self.ask(&frame.id, "begin", json!([number, text]))? {
            Some::<String>(keys) if keys.is_empty() => BACKSPACE.into(),
            keys => keys.unwrap_or_default(),
        };
        self.driver.press(&frame.id, &(keys + if submit { "\n" } else { "" }))?;
        self.settle(QUIET)
    }

    /// The element that an action is about to be taken on.
    fn find(&mut self, reference: &str) -> Result<(Frame, u64)> {
        self.has_acted = true;
        let number = reference.trim().trim_start_matches(['e', 'E']).parse().ok();
        let found = number.and_then(|it| Some((self.elements.frame_of.get(&it)?, it)));
        found.map(|(index, number)| (self.elements.frames[*index].clone(), number)).ok_or_else(
            || {
                Error::Page(format!(
                    "`{}` is not in the last snapshot; use a ref from that",
                    shown(reference)
                ))
            },
        )
    }

    /// Calls one of the script's functions.
    fn ask<T: DeserializeOwned>(
        &mut self,
        frame: &str,
        name: &str,
        arguments: serde_json::Value,
    ) -> Result<T> {
        let call = format!("{SCRIPT}; bulkhead.call('{name}', {arguments})");
        let answer =
            serde_json::from_str::<Result<T, String>>(&self.driver.evaluate(frame, &call)?);
        let answer = answer.map_err(|_| Error::Page("the page cannot be read".into()))?;
        answer.map_err(|why| Error::Page(shown(why)))
    }
}
