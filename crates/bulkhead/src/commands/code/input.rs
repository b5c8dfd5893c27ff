//! Reads the code, and the files that are handed in.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use bulkhead_plan::code::Language;
use bulkhead_tools::code::{self, MAX_CODE_BYTES, MAX_FILE_BYTES, MAX_FILES};

use crate::error::Error;
use crate::output::shown;

/// The code as an editor may have saved it, without its byte order mark and with plain line ends.
pub fn code(given: Option<&str>, file: Option<&Path>) -> Result<String, Error> {
    if let Some(code) = given {
        return Ok(code.into());
    }
    let (mut bytes, most) = (Vec::new(), MAX_CODE_BYTES as u64 + 1);
    let path = file.unwrap_or("-".as_ref());
    let read = match name(path) {
        Some(_) => File::open(path).and_then(|it| it.take(most).read_to_end(&mut bytes)),
        None if file.is_none() && io::stdin().is_terminal() => {
            return Err(Error::new("give the code with -c, in a file, or on standard input"));
        }
        None => io::stdin().take(most).read_to_end(&mut bytes),
    };
    read.map_err(|cause| Error::io("read", path, cause))?;
    if bytes.len() > MAX_CODE_BYTES {
        return Err(Error::new(format!("the code is longer than {} MiB", MAX_CODE_BYTES >> 20)));
    }
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().map(|it| unit(*it)).collect::<Vec<_>>()).ok()
    };
    let text = match &*bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Into::into),
    };
    let text = text.ok_or_else(|| Error::new("the code is not text; save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n"))
}

/// What tracebacks call the code in a file. Standard input has no name.
pub fn name(file: &Path) -> Option<String> {
    let name = file.file_name().unwrap_or(file.as_os_str());
    (file != Path::new("-")).then(|| name.to_string_lossy().into())
}

/// The language that a `#!` line names.
pub fn language_of(code: &str) -> Option<Language> {
    code.strip_prefix("#!")?.lines().next()?.split([' ', '/']).find_map(Language::named)
}

/// Reads each `PATH[:NAME]`. Links within a folder are left out: a sandbox may have made them.
pub fn files(inputs: &[PathBuf]) -> Result<Vec<code::File>, Error> {
    let mut gathered = Gathered { files: Vec::new(), room: MAX_FILE_BYTES };
    for input in inputs {
        let split = input.to_str().and_then(|it| it.rsplit_once(':')).filter(|_| !input.exists());
        let (path, name) = match split {
            Some((path, name)) => (Path::new(path), Path::new(name)),
            None => (&**input, input.file_name().unwrap_or_default().as_ref()),
        };
        gathered.add(path, name)?;
    }
    let mut names: Vec<_> = gathered.files.iter().map(|file| &file.path).collect();
    names.sort();
    if let Some([twice, _]) = names.array_windows().find(|[one, other]| one == other) {
        return Err(Error::new(format!(
            "two inputs are named {}; rename one with PATH:NAME",
            shown(twice)
        )));
    }
    Ok(gathered.files)
}

struct Gathered {
    files: Vec<code::File>,
    room: u64,
}

impl Gathered {
    fn add(&mut self, path: &Path, name: &Path) -> Result<(), Error> {
        let unreadable = |cause| Error::io("read", path, cause);
        if path.is_dir() {
            for entry in fs::read_dir(path).map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                if entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
                    self.add(&entry.path(), &name.join(entry.file_name()))?;
                }
            }
            return Ok(());
        }
        let mut contents = Vec::new();
        let file = File::open(path).map_err(unreadable)?;
        let length =
            file.take(self.room + 1).read_to_end(&mut contents).map_err(unreadable)? as u64;
        if length > self.room || self.files.len() == MAX_FILES {
            let limit = MAX_FILE_BYTES >> 20;
            return Err(Error::new(format!(
                "the inputs may be {MAX_FILES} files of {limit} MiB together; use --mount"
            )));
        }
        let name = name
            .to_str()
            .ok_or_else(|| Error::new(format!("the name {} is not UTF-8", shown(name))))?;
        self.room -= length;
        self.files.push(code::File::new(name, contents));
        Ok(())
    }
}
