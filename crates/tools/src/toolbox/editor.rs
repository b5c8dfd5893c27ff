//! The `text_editor` tool.

use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Mutex;

use bulkhead_plan::Tool;
use bulkhead_runtime::store::{Dir, Kind};
use rustix::fs::OFlags;
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::MAX_TEXT;
use super::disk::{MAX_FILE_BYTES, Place};
use super::document::Document;
use super::{Answer, Cancel, Content, Definition, Toolbox, parse};
use crate::error::{Result, Step, refused};

/// Lines that are shown on each side of an edit.
const AROUND: usize = 3;

pub const TOOLS: &[Definition] = &[Definition {
    names: &["text_editor", "str_replace_based_edit_tool", "str_replace_editor"],
    grant: Tool::TextEditor,
    describe: |_| {
        let description = "Views and edits files in the sandbox. `view` shows a text file with \
            line numbers, an image, or two levels of a folder. `create` writes a whole file. \
            `str_replace` replaces the one place that has `old_str`. `insert` adds lines. Edits \
            keep a file's encoding and line ends.";
        let schema = json!({"type": "object", "required": ["command", "path"], "properties": {
            "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
            "path": {"type": "string", "description": "A path in the sandbox."},
            "view_range": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2, "description": "For view: the first and last line, from 1. A last of -1 is the end."},
            "file_text": {"type": "string", "description": "For create: the contents."},
            "old_str": {"type": "string", "description": "For str_replace: the exact text, which must be in the file once."},
            "new_str": {"type": "string", "description": "For str_replace: what takes its place. Without it, the text is removed."},
            "insert_line": {"type": "integer", "minimum": 0, "description": "For insert: the line that the text follows. 0 is the start."},
            "insert_text": {"type": "string", "description": "For insert: the lines to add."},
        }});
        (description.into(), schema)
    },
    call,
}];

#[derive(Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
enum Input {
    View {
        path: String,
        view_range: Option<[i64; 2]>,
    },
    Create {
        path: String,
        file_text: String,
    },
    StrReplace {
        path: String,
        old_str: String,
        new_str: Option<String>,
    },
    /// Earlier versions of Anthropic's tool have the text in `new_str`.
    Insert {
        path: String,
        insert_line: usize,
        insert_text: Option<String>,
        new_str: Option<String>,
    },
}

/// Two edits at once would lose one.
#[derive(Default)]
struct Turn(Mutex<()>);

fn call(toolbox: &Toolbox, input: Value, cancel: &Cancel) -> Result<Answer> {
    let (input, turn) = (parse(input)?, toolbox.state::<Turn>());
    let _turn = cancel.lock(&turn.0)?;
    match input {
        Input::View { path, view_range } => view(&Place::new(toolbox, "view", &path)?, view_range),
        Input::Create { path, file_text } => {
            if file_text.len() > MAX_FILE_BYTES {
                return refused("`file_text` is longer than 16 MiB");
            }
            let place = Place::new(toolbox, "create", &path)?;
            let (file, _) = place.open("write", OFlags::WRONLY | OFlags::CREATE)?;
            place.write(&file, 0, file_text.as_bytes())?;
            Ok(Answer::of(format!("Wrote {}.", place.path.display())))
        }
        Input::StrReplace { path, old_str, new_str } => {
            let new = new_str.unwrap_or_default();
            edit(toolbox, &path, &new, |document| document.replace(&old_str, &new))
        }
        Input::Insert { path, insert_line, insert_text, new_str } => {
            let Some(new) = insert_text.or(new_str) else {
                return refused("`insert` needs `insert_text`");
            };
            edit(toolbox, &path, &new, |it| it.insert(insert_line, &new).map(|()| insert_line + 1))
        }
    }
}

/// `change` gives the number of the line where it has put `new`.
fn edit(
    toolbox: &Toolbox,
    path: &str,
    new: &str,
    change: impl FnOnce(&mut Document) -> Result<usize>,
) -> Result<Answer> {
    let place = Place::new(toolbox, "edit", path)?;
    let (file, _) = place.open("edit", OFlags::RDWR)?;
    let mut document = text(contents(&place, &file)?)?;
    let line = change(&mut document)?;
    place.write(&file, 0, &document.to_bytes()?)?;
    let last = line + new.lines().count().saturating_sub(1) + AROUND;
    let lines = numbered(&document, line.saturating_sub(AROUND).max(1), last);
    Ok(Answer::of(format!("Edited {}:\n{lines}", place.path.display())))
}

fn view(place: &Place<'_>, range: Option<[i64; 2]>) -> Result<Answer> {
    if let Ok(folder) = place.files.root.folder(&place.path) {
        let mut text = format!("Two levels of {}, without hidden entries:\n", place.path.display());
        list(&folder, &place.path, true, &mut text).step_on("list", &place.path)?;
        if text.len() > MAX_TEXT {
            text += "[output cut: view a folder further down]";
        }
        return Ok(Answer::of(text));
    }
    let bytes = contents(place, &place.open("view", OFlags::RDONLY)?.0)?;
    if let Some(image) = Content::image(&bytes) {
        return image.map(|image| Answer::new(vec![image])).or_else(refused);
    }
    let document = text(bytes)?;
    let count = document.lines().count();
    let (first, last) = match range
        .map(|[first, last]| (first, if last == -1 { i64::MAX } else { last }))
    {
        _ if count == 0 => return Ok(Answer::of("[the file is empty]")),
        None => (1, count),
        Some((first, last)) if (1..=last.min(count as i64)).contains(&first) => {
            (first as usize, last as usize)
        }
        Some(_) => {
            return refused(format!("`view_range` is a first and a last line, from 1 to {count}"));
        }
    };
    Ok(Answer::of(numbered(&document, first, last)))
}

fn contents(place: &Place<'_>, file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match file
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .step_on("read", &place.path)?
    {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => refused("the file is larger than 16 MiB; use a command such as `sed` on it"),
    }
}

fn text(bytes: Vec<u8>) -> Result<Document> {
    Document::read(bytes).map_or_else(|| refused("it is a binary file, and not text"), Ok)
}

fn numbered(document: &Document, first: usize, last: usize) -> String {
    let mut text = String::new();
    for (number, line) in (1..=last).zip(document.lines()).skip(first - 1) {
        if number > first && text.len() + line.len() > MAX_TEXT {
            let count = document.lines().count();
            _ = write!(text, "[output cut: go on with view_range [{number}, {count}]]");
            break;
        }
        let shown = &line[..line.floor_char_boundary(MAX_TEXT)];
        let note = if shown.len() < line.len() { " [output cut: the line goes on]" } else { "" };
        _ = writeln!(text, "{number:>6}\t{shown}{note}");
    }
    text
}

fn list(folder: &Dir, path: &Path, descend: bool, text: &mut String) -> std::io::Result<()> {
    for (name, kind) in folder.list()? {
        if name.as_encoded_bytes().starts_with(b".") || text.len() > MAX_TEXT {
            continue;
        }
        let (path, is_folder) = (path.join(&name), kind == Kind::Folder);
        _ = writeln!(text, "{}{}", path.display(), if is_folder { "/" } else { "" });
        if is_folder && descend && name != "node_modules" && path != Path::new("/proc") {
            _ = folder.folder(&name).and_then(|inner| list(&inner, &path, false, text));
        }
    }
    Ok(())
}
