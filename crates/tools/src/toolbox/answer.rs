//! What a tool gives back, in the form and within the limits of Anthropic's `tool_result`.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Serialize, Serializer};
use serde_json::json;

/// Bytes of a command's output, or of a file, in one answer.
pub(crate) const MAX_TEXT: usize = 30_000;
/// In base64 this is the 5 MiB that the API takes.
pub(crate) const MAX_IMAGE_BYTES: usize = (5 << 20) / 4 * 3;
pub(crate) const MAX_IMAGE_SIDE: u32 = 8000;

/// A tool's result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// What the model is shown. It is never empty, and an error has only text.
    pub content: Vec<Content>,
    /// Whether the tool, or the command that it ran, failed.
    pub is_error: bool,
}

/// One part of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// Text. It may be a sandbox's, with any control character.
    Text(String),
    /// A picture.
    Image {
        /// `image/png`, `image/jpeg`, `image/gif` or `image/webp`.
        media_type: String,
        /// Its bytes, in base64.
        data: String,
    },
}

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let block = match self {
            Self::Text(text) => json!({"type": "text", "text": text}),
            Self::Image { media_type, data } => {
                let source = json!({"type": "base64", "media_type": media_type, "data": data});
                json!({"type": "image", "source": source})
            }
        };
        block.serialize(out)
    }
}

impl Content {
    /// The image in `bytes`, or why a model cannot be shown it. `None` if they are no image.
    pub(crate) fn image(bytes: &[u8]) -> Option<Result<Self, String>> {
        let side = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        let (kind, longest) = match bytes {
            [0x89, b'P', b'N', b'G', ..] => ("png", side(16)?.max(side(20)?)),
            [0xff, 0xd8, 0xff, ..] => ("jpeg", 0),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => ("gif", 0),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => ("webp", 0),
            _ => return None,
        };
        if bytes.len() > MAX_IMAGE_BYTES || longest > MAX_IMAGE_SIDE {
            return Some(Err(format!(
                "the image is too large to show: scale it down to 3.75 MiB and {MAX_IMAGE_SIDE} \
                 pixels a side"
            )));
        }
        let (media_type, data) = (format!("image/{kind}"), BASE64_STANDARD.encode(bytes));
        Some(Ok(Self::Image { media_type, data }))
    }
}

impl Answer {
    /// A success with these parts.
    pub fn new(content: Vec<Content>) -> Self {
        Self { content, is_error: false }
    }

    /// A success with one text.
    pub fn of(text: impl Into<String>) -> Self {
        Self::new(vec![Content::Text(text.into())])
    }

    /// A failure.
    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::of(text) }
    }

    /// Its texts, with a line end between them.
    pub fn text(&self) -> String {
        let texts = self.content.iter().filter_map(|part| match part {
            Content::Text(text) => Some(&**text),
            Content::Image { .. } => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    /// The API refuses a blank text, and an image in an error.
    pub(super) fn settled(mut self) -> Self {
        self.content.retain(|part| !matches!(part, Content::Text(text) if text.trim().is_empty()));
        for part in self.content.iter_mut().filter(|_| self.is_error) {
            if matches!(part, Content::Image { .. }) {
                *part = Content::Text("[an image is left out, since the call failed]".into());
            }
        }
        if self.content.is_empty() {
            self.content.push(Content::Text("[no output]".into()));
        }
        self
    }
}

/// The start and the end of an output of any length.
#[derive(Debug, Default)]
pub(crate) struct Clip {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Clip {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(MAX_TEXT / 2 - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        let over = self.tail.len().saturating_sub(MAX_TEXT / 2);
        self.tail.drain(..over);
        self.left_out += over as u64;
    }

    /// Adds `text` from the start of a line.
    pub fn push_line(&mut self, text: &str) {
        if self.tail.back().or(self.head.last()).is_some_and(|last| *last != b'\n') {
            self.push(b"\n");
        }
        self.push(text.as_bytes());
    }

    /// Bytes that are not UTF-8, and NUL, become U+FFFD.
    pub fn into_text(mut self) -> String {
        if self.left_out > 0 {
            let note = format!(
                "\n[output cut: {} bytes are left out here; write it to a file, and read that in \
                 parts]\n",
                self.left_out
            );
            self.head.extend(note.bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).replace('\0', "\u{fffd}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clip_keeps_both_ends_however_it_is_fed() {
        let whole: String = (0..20_000).map(|number| format!("{number}\n")).collect();
        let texts = [1, 7, MAX_TEXT, whole.len()].map(|size| {
            let mut clip = Clip::default();
            whole.as_bytes().chunks(size).for_each(|chunk| clip.push(chunk));
            clip.into_text()
        });
        assert!(texts.iter().all(|text| *text == texts[0]));
        assert!(texts[0].starts_with("0\n1\n") && texts[0].ends_with("19998\n19999\n"));
        assert!(texts[0].contains(&format!("{} bytes", whole.len() - MAX_TEXT)));
    }

    #[test]
    fn an_answer_is_one_that_the_api_takes() {
        let image = Content::image(b"GIF89a").unwrap().unwrap();
        let answer = Answer::new(vec![Content::Text("\n".into()), image]).settled();
        let source = json!({"type": "base64", "media_type": "image/gif", "data": "R0lGODlh"});
        let expected = json!({"content": [{"type": "image", "source": source}], "is_error": false});
        assert_eq!(json!(answer), expected);
        assert!(Answer { is_error: true, ..answer }.settled().text().contains("left out"));
        assert_eq!(Answer::of("").settled().text(), "[no output]");
    }
}
