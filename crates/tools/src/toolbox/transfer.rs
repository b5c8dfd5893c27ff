//! The tools that move files in and out. The bytes travel in the call, so no host path is named.

use std::io::{Read, Seek, SeekFrom};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use bulkhead_plan::Tool;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::disk::{MAX_FILE_BYTES, Place};
use super::{Answer, Cancel, Definition, Toolbox, parse};
use crate::error::{Result, Step, refused};

/// What a download gives if no length is asked for.
const PART_BYTES: usize = 256 << 10;

pub const TOOLS: &[Definition] = &[
    Definition {
        names: &["upload_file"],
        grant: Tool::Files,
        describe: |_| {
            let description = "Writes a file in the sandbox, with the folders above it. Send one \
                of over 16 MiB in parts, with `append`.";
            let schema = json!({"type": "object", "required": ["path", "content"], "properties": {
                "path": {"type": "string", "description": "Where it goes in the sandbox."},
                "content": {"type": "string", "description": "Its contents."},
                "encoding": {"type": "string", "enum": ["text", "base64"], "description": "What `content` is. The default is text."},
                "append": {"type": "boolean", "description": "Add to the end of the file."},
            }});
            (description.into(), schema)
        },
        call: upload,
    },
    Definition {
        names: &["download_file"],
        grant: Tool::Files,
        describe: |_| {
            let description = "Reads a file in the sandbox. Returns JSON with its `size`, and \
                `content` in the stated `encoding`. If more follows, `next_offset` says where.";
            let schema = json!({"type": "object", "required": ["path"], "properties": {
                "path": {"type": "string", "description": "The file in the sandbox."},
                "encoding": {"type": "string", "enum": ["text", "base64"], "description": "The default is text if the bytes are UTF-8, else base64."},
                "offset": {"type": "integer", "minimum": 0, "description": "The first byte. The default is 0."},
                "length": {"type": "integer", "minimum": 1, "maximum": MAX_FILE_BYTES, "description": "The most bytes. The default is 262144."},
            }});
            (description.into(), schema)
        },
        call: download,
    },
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[serde(alias = "utf-8", alias = "utf8")]
    Text,
    Base64,
}

#[derive(Deserialize)]
struct Upload {
    path: String,
    content: String,
    encoding: Option<Encoding>,
    append: Option<bool>,
}

#[derive(Deserialize)]
struct Download {
    path: String,
    encoding: Option<Encoding>,
    offset: Option<u64>,
    length: Option<usize>,
}

fn upload(toolbox: &Toolbox, input: Value, _: &Cancel) -> Result<Answer> {
    let Upload { path, content, encoding, append } = parse(input)?;
    let mut bytes = content.into_bytes();
    if encoding == Some(Encoding::Base64) {
        // `base64` wraps its lines.
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        while bytes.pop_if(|byte| *byte == b'=').is_some() {}
        let decoded = BASE64_STANDARD_NO_PAD.decode(bytes);
        bytes = decoded.or_else(|cause| refused(format!("`content` is not base64: {cause}")))?;
    }
    if bytes.len() > MAX_FILE_BYTES {
        return refused("one call takes 16 MiB; send the file in parts, with `append`");
    }
    let place = Place::new(toolbox, "upload", &path)?;
    let (file, length) = place.open("write", OFlags::WRONLY | OFlags::CREATE)?;
    let at = if append == Some(true) { length } else { 0 };
    place.write(&file, at, &bytes)?;
    Ok(Answer::of(format!("{} now has {} bytes.", place.path.display(), at + bytes.len() as u64)))
}

fn download(toolbox: &Toolbox, input: Value, _: &Cancel) -> Result<Answer> {
    let Download { path, encoding, offset, length } = parse(input)?;
    let (offset, length) = (offset.unwrap_or(0), length.unwrap_or(PART_BYTES));
    if !(1..=MAX_FILE_BYTES).contains(&length) {
        return refused("`length` is from 1 byte to 16 MiB; read the file in parts, with `offset`");
    }
    let place = Place::new(toolbox, "download", &path)?;
    let (mut file, size) = place.open("read", OFlags::RDONLY)?;
    if offset > size {
        return refused(format!("`offset` is past the end: the file has {size} bytes"));
    }
    let mut bytes = Vec::new();
    let read = file.seek(SeekFrom::Start(offset));
    read.and_then(|_| file.take(length as u64).read_to_end(&mut bytes))
        .step_on("read", &place.path)?;

    // A part may end within a character, which is then left for the next.
    let is_last = offset + bytes.len() as u64 >= size;
    let text = match str::from_utf8(&bytes) {
        Err(cut) if cut.error_len().is_none() && !is_last && cut.valid_up_to() > 0 => {
            str::from_utf8(&bytes[..cut.valid_up_to()]).ok()
        }
        text => text.ok(),
    };
    let (encoding, count, content) = match (encoding, text) {
        (Some(Encoding::Text), None) => return refused("it is not UTF-8; ask for base64"),
        (Some(Encoding::Text), Some(text)) => (Encoding::Text, text.len(), text.into()),
        (None, Some(text)) if !text.contains('\0') => (Encoding::Text, text.len(), text.into()),
        _ => (Encoding::Base64, bytes.len(), BASE64_STANDARD.encode(&bytes)),
    };
    let next = Some(offset + count as u64).filter(|next| *next < size);
    let part = json!({
        "path": place.path.to_string_lossy(),
        "size": size,
        "encoding": encoding,
        "content": content,
        "next_offset": next,
    });
    Ok(Answer::of(part.to_string()))
}
