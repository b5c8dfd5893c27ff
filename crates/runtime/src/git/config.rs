//! Reads git's settings files without running git, which would take as long as a whole start.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use crate::paths;

const MAX_BYTES: u64 = 1 << 20;
/// The key that stands for whatever could not be read.
const UNREADABLE: &str = "?";

/// One line of settings. Section and name are in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub key: String,
    pub value: String,
}

/// A file's own settings, in order. Includes are not followed.
pub fn read(path: &Path) -> Vec<Setting> {
    match paths::read(path, MAX_BYTES) {
        Ok(bytes) => parse(&String::from_utf8_lossy(&bytes)),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        Err(_) => vec![unreadable()],
    }
}

fn unreadable() -> Setting {
    Setting { key: UNREADABLE.into(), value: String::new() }
}

pub fn parse(text: &str) -> Vec<Setting> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut parser = Parser { rest: text.chars().peekable(), settings: Vec::new() };
    if parser.file().is_none() {
        parser.settings.push(unreadable());
    }
    parser.settings
}

struct Parser<'a> {
    rest: Peekable<Chars<'a>>,
    settings: Vec<Setting>,
}

impl Parser<'_> {
    fn file(&mut self) -> Option<()> {
        let mut section = String::new();
        while let Some(&next) = self.rest.peek() {
            match next {
                ' ' | '\t' | '\r' | '\n' => _ = self.rest.next(),
                '#' | ';' => _ = self.take(|c| c != '\n'),
                '[' => section = self.section()?,
                _ if next.is_ascii_alphabetic() => {
                    let name = self.take(|c| c.is_ascii_alphanumeric() || c == '-').to_lowercase();
                    self.take(|c| c == ' ' || c == '\t');
                    let value = match self.rest.next() {
                        None | Some('\n') => "true".into(),
                        Some('=') => self.value()?,
                        Some(_) => return None,
                    };
                    self.settings.push(Setting { key: format!("{section}.{name}"), value });
                }
                _ => return None,
            }
        }
        Some(())
    }

    fn section(&mut self) -> Option<String> {
        self.rest.next();
        let mut name = self.take(|c| c.is_ascii_alphanumeric() || "-.".contains(c)).to_lowercase();
        if !self.take(|c| c == ' ' || c == '\t').is_empty() {
            self.rest.next_if_eq(&'"')?;
            name.push('.');
            loop {
                match self.rest.next_if(|c| *c != '\n')? {
                    '"' => break,
                    '\\' => name.push(self.rest.next_if(|c| *c != '\n')?),
                    other => name.push(other),
                }
            }
        }
        self.rest.next_if_eq(&']').map(|_| name)
    }

    fn value(&mut self) -> Option<String> {
        let (mut value, mut kept, mut quoted) = (String::new(), 0, false);
        while let Some(next) = self.rest.next_if(|c| *c != '\n') {
            match next {
                ' ' | '\t' | '\r' if !quoted => {
                    value.extend((!value.is_empty()).then_some(next));
                    continue;
                }
                '#' | ';' if !quoted => {
                    self.take(|c| c != '\n');
                    continue;
                }
                '"' => quoted = !quoted,
                '\\' => match self.rest.next().unwrap_or('\n') {
                    '\n' => {}
                    'n' => value.push('\n'),
                    't' => value.push('\t'),
                    'b' => value.push('\x08'),
                    escaped @ ('\\' | '"') => value.push(escaped),
                    _ => return None,
                },
                other => value.push(other),
            }
            kept = value.len();
        }
        value.truncate(kept);
        (!quoted).then_some(value)
    }

    fn take(&mut self, wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.rest.next_if(|c| wanted(*c))).collect()
    }
}

/// One setting as a section of its own.
pub fn write(key: &str, value: &str) -> String {
    let quote = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let (section, name) = key.rsplit_once('.').unwrap_or_default();
    let header = match section.split_once('.') {
        Some((section, within)) => format!("{section} \"{}\"", quote(within)),
        None => section.into(),
    };
    format!("[{header}]\n\t{name} = \"{}\"\n", quote(value))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn as_git_reads(text: &str) -> Option<Vec<Setting>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let git = Command::new("git")
            .args(["config", "-z", "-l", "-f"])
            .arg(file.path())
            .output()
            .unwrap();
        let setting = |entry: &str| {
            let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            Setting { key: key.into(), value: value.into() }
        };
        let listed = String::from_utf8(git.stdout).unwrap();
        git.status.success().then(|| listed.split_terminator('\0').map(setting).collect())
    }

    #[test]
    fn settings_read_as_git_reads_them() {
        for text in [
            "\u{feff}[User]\r\n\r\n  Name = Ada  L # note\r\n\temail=\"a;b@c\"\r\n",
            "[user] name = x\n[core] fsmonitor = y ; z \\\n pager = p",
            "[a \"B \\\"c\"]k = 1 \\\n 2\nflag\n[x.Y]z=\"\\t\" \n",
            "[user]\nname = \"a\\\\\"\n[core]\neditor = e\n",
            "[user]\nname = a\r[core]\reditor = e\n",
            &write("remote.a\"b.url", " x\\\"\n#y "),
        ] {
            // Older releases of git turn the white space inside a value into spaces.
            let shown = |all: Option<Vec<Setting>>| format!("{all:?}").replace(r"\r", " ");
            assert_eq!(shown(Some(parse(text))), shown(as_git_reads(text)), "{text:?}");
        }
    }

    #[test]
    fn what_git_refuses_is_marked() {
        for text in ["[user\nname = a", "[user]\nname = \"a\n", "[user]\nname = \\q", "[a]\n1 = 2"]
        {
            assert_eq!(as_git_reads(text), None, "{text:?}");
            assert_eq!(parse(text).last(), Some(&unreadable()), "{text:?}");
        }
    }
}
