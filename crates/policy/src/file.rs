//! Reads a policy file into settings. Keys and types are checked here, and values when they are
//! applied.

use std::collections::BTreeSet;
use std::path::PathBuf;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::draft::{Origin, Setting};
use crate::error::quote;
use crate::keys::{KEYS, Key, Kind, MAX_ITEMS};
use crate::{Error, encoding, words};

/// The version of the format that this crate reads.
pub(crate) const VERSION: u32 = 1;

type Value<'t> = Spanned<DeValue<'t>>;

/// A parsed policy file.
#[derive(Clone, Debug)]
pub struct PolicyFile {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) settings: Vec<Setting>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) path: Option<PathBuf>,
    pub(crate) of_project: bool,
}

impl PolicyFile {
    /// The size of the largest file that is accepted.
    pub const MAX_BYTES: usize = 256 << 10;

    /// Parses a file that messages will call `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > Self::MAX_BYTES {
            let most = Self::MAX_BYTES >> 10;
            return Err(Error::new(name, format!("a policy can be at most {most} KiB")));
        }
        let text = encoding::decode(bytes).map_err(|(text, offset)| {
            Error::in_text(name, &text, offset, "this is not UTF-8 text; save it as UTF-8".into())
        })?;
        let settings = read(&text).map_err(|(offset, problem)| {
            // The line may be a secret's value, written where no value belongs.
            let is_delicate =
                ["[secrets.NAME]", "[logins.NAME]"].iter().any(|it| problem.contains(it));
            let error = Error::in_text(name, &text, offset, problem);
            if is_delicate { error.without_its_text() } else { error }
        })?;
        Ok(Self { name: name.into(), text, settings, folder: None, path: None, of_project: false })
    }

    /// Makes its relative paths start from `folder`, in place of the caller's working directory.
    /// The folder is absolute and free of symbolic links.
    #[must_use]
    pub fn in_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Like [`in_folder`](Self::in_folder), and makes that folder the default workspace.
    #[must_use]
    pub fn of_project(self, folder: impl Into<PathBuf>) -> Self {
        Self { of_project: true, ..self.in_folder(folder) }
    }

    /// Records the file's absolute path, so that the plan keeps it from the sandbox.
    #[must_use]
    pub fn stored_at(self, path: impl Into<PathBuf>) -> Self {
        Self { path: Some(path.into()), ..self }
    }
}

/// An offset in the text, and what is wrong there.
type Fault = (usize, String);

fn read(text: &str) -> Result<Vec<Setting>, Fault> {
    let document = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        (offset, format!("invalid TOML: {}{}", error.message(), syntax_hint(text, offset)))
    })?;
    // The version goes first, so that a newer file is not blamed for its newer keys.
    for (name, value) in document.get_ref() {
        if words::same(name.get_ref(), "version") {
            check_version(value)?;
        }
    }
    let mut settings = Vec::new();
    read_table("", document.get_ref(), &mut settings)?;
    Ok(settings)
}

fn syntax_hint(text: &str, offset: usize) -> &'static str {
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line = text[start..].split('\n').next().unwrap_or_default().trim_end();
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    if line.contains('\r') {
        "; save the file with LF or CRLF line ends"
    } else if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if line.contains('\u{a0}') {
        "; this line has a no-break space"
    } else if value.starts_with(|c: char| c.is_ascii_digit())
        && value.split('#').next().is_some_and(|value| value.contains(char::is_alphabetic))
    {
        "; a value with a unit needs quotes, as in \"384M\""
    } else {
        ""
    }
}

fn check_version(value: &Value<'_>) -> Result<(), Fault> {
    let written = value.get_ref().as_str().map(str::to_owned).or_else(|| number(value.get_ref()));
    let problem = match written.and_then(|text| text.trim().parse::<u64>().ok()) {
        Some(version) if version == u64::from(VERSION) => return Ok(()),
        Some(version @ 1..) => format!(
            "this policy is version {version}, and this Bulkhead reads version {VERSION}; \
             upgrade Bulkhead"
        ),
        _ => format!("`version` must be {VERSION}"),
    };
    Err((value.span().start, problem))
}

fn read_table(table: &str, entries: &DeTable<'_>, out: &mut Vec<Setting>) -> Result<(), Fault> {
    let mut seen = BTreeSet::new();
    for (written, at, value) in in_order(entries) {
        let key = KEYS.iter().filter(|key| !key.path.is_empty()).find(|key| match key.place() {
            (own, name) if own == table => words::same(written, name),
            (own, _) => table.is_empty() && words::same(written, own),
        });
        let key = key.ok_or_else(|| (at, unknown(table, written)))?;
        let (own_table, name) = key.place();
        let name = if own_table == table { name } else { own_table };
        if !seen.insert(name) {
            return Err((at, format!("{} is a second spelling of `{name}`", quote(written))));
        }
        match value.get_ref() {
            _ if own_table == table => read_key(key, at, value, out)?,
            DeValue::Table(inner) => read_table(own_table, inner, out)?,
            _ => return Err((at, format!("`{name}` is a table; put its keys under `[{name}]`"))),
        }
    }
    Ok(())
}

/// A table's names, their offsets and their values, as the file orders them.
fn in_order<'a, 't>(table: &'a DeTable<'t>) -> Vec<(&'a str, usize, &'a Value<'t>)> {
    let mut entries: Vec<_> =
        table.iter().map(|(name, value)| (&**name.get_ref(), name.span().start, value)).collect();
    entries.sort_by_key(|(_, offset, _)| *offset);
    entries
}

fn read_key(
    key: &'static Key,
    at: usize,
    value: &Value<'_>,
    out: &mut Vec<Setting>,
) -> Result<(), Fault> {
    if let Kind::Tables(fields) | Kind::Named(fields) = key.kind {
        return read_entries(key, fields, at, value, out);
    }
    let start = out.len();
    let mut add = |text: String, at| {
        out.extend(Setting::each(key, text.into(), Origin::File(at)));
        if out.len() - start > MAX_ITEMS {
            return Err((at, format!("`{}` can hold at most {MAX_ITEMS} items", key.path)));
        }
        Ok(())
    };
    match (key.kind, value.get_ref()) {
        (Kind::Variables, DeValue::Table(variables)) => in_order(variables)
            .into_iter()
            .try_for_each(|(name, at, value)| match value.get_ref() {
                _ if name.contains('=') => Err((at, format!("{} holds a `=`", quote(name)))),
                DeValue::String(text) => add(format!("{name}={text}"), at),
                _ => Err((at, format!("the value of {} needs quotes", quote(name)))),
            }),
        (_, DeValue::Array(items)) if key.never_empty && items.is_empty() => {
            Err((at, format!("`{}` is empty; add an item, or leave the key out", key.path)))
        }
        (_, DeValue::Array(items)) if key.list => {
            items.iter().try_for_each(|item| add(scalar(key, item)?, item.span().start))
        }
        _ => add(scalar(key, value)?, value.span().start),
    }
}

/// Reads the tables under `key`: for each a setting of `key` itself, and then those of its fields.
fn read_entries(
    key: &'static Key,
    fields: &'static [Key],
    at: usize,
    value: &Value<'_>,
    out: &mut Vec<Setting>,
) -> Result<(), Fault> {
    let header = match key.kind {
        Kind::Named(_) => format!("[{}.NAME]", key.path),
        _ => format!("[[{}]]", key.path),
    };
    let misshapen = |at| (at, format!("`{}` holds tables; put keys under `{header}`", key.path));
    let entries = match (key.kind, value.get_ref()) {
        (Kind::Named(_), DeValue::Table(table)) => in_order(table),
        (Kind::Tables(_), DeValue::Table(_)) => vec![("", at, value)],
        (Kind::Tables(_), DeValue::Array(items)) => {
            items.iter().map(|item| ("", item.span().start, item)).collect()
        }
        _ => return Err(misshapen(at)),
    };
    if entries.len() > MAX_ITEMS {
        return Err((at, format!("`{}` can hold at most {MAX_ITEMS} items", key.path)));
    }
    for (name, at, entry) in entries {
        let table = entry.get_ref().as_table().ok_or_else(|| misshapen(at))?;
        out.extend(Setting::each(key, name.into(), Origin::File(at)));
        let mut seen = BTreeSet::new();
        for (written, at, value) in in_order(table) {
            let field = fields.iter().find(|field| words::same(written, field.place().1));
            let field = field.ok_or_else(|| (at, unknown_field(&header, fields, written)))?;
            if !seen.insert(field.path) {
                let name = field.place().1;
                return Err((at, format!("{} is a second spelling of `{name}`", quote(written))));
            }
            read_key(field, at, value, out)?;
        }
    }
    Ok(())
}

fn unknown_field(header: &str, fields: &[Key], written: &str) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.place().1).collect();
    let hint = match words::nearest(written, names.iter().map(|name| (*name, name))) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the keys here are {}", names.join(", ")),
    };
    format!("unknown key {} under `{header}`; {hint}", quote(written))
}

/// A value as its flag would spell it.
fn scalar(key: &Key, value: &Value<'_>) -> Result<String, Fault> {
    let found = value.get_ref();
    let string = || found.as_str().map(str::to_owned);
    let (text, wanted) = match key.kind {
        Kind::Switch => (found.as_bool().map(|on| on.to_string()), "true or false, without quotes"),
        Kind::Amount | Kind::Version => {
            (string().or_else(|| number(found)), "a number or a string")
        }
        Kind::Variables | Kind::Tables(_) | Kind::Named(_) => {
            (None, "a table such as { NAME = \"value\" }")
        }
        Kind::Text | Kind::Choice(_) | Kind::Hosts | Kind::Words => (string(), "a string"),
    };
    text.ok_or_else(|| {
        let subject = if key.list { "each item of " } else { "" };
        let (path, found) = (key.path, found.type_str());
        (value.span().start, format!("{subject}`{path}` must be {wanted}; found {found}"))
    })
}

fn number(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::Integer(integer) => Some(
            i128::from_str_radix(integer.as_str(), integer.radix())
                .map_or_else(|_| u128::MAX.to_string(), |number| number.to_string()),
        ),
        DeValue::Float(float) => float.as_str().parse::<f64>().ok().map(|float| float.to_string()),
        _ => None,
    }
}

fn unknown(table: &str, written: &str) -> String {
    let keys = || KEYS.iter().filter(|key| !key.path.is_empty());
    let here = || keys().filter(|key| key.place().0 == table);
    let tables = || keys().map(|key| key.place().0).filter(|table| !table.is_empty());
    // A key is also found by its flag's name, and by its dotted path in quotes.
    let spellings = here().chain(keys()).flat_map(|key| {
        let flag = key.flag.map(|(flag, _)| (flag, key.place()));
        let path = written.contains('.').then_some((key.path, key.place()));
        [Some((key.place().1, key.place())), flag, path].into_iter().flatten()
    });
    let candidates = tables().map(|table| (table, (table, ""))).chain(spellings);
    let hint = match words::nearest(written, candidates) {
        Some((own, "")) => format!("did you mean the table `[{own}]`?"),
        Some((own, name)) if own == table => format!("did you mean `{name}`?"),
        Some(("", name)) => format!("did you mean `{name}`, above the first table?"),
        Some((own, name)) => format!("did you mean `{name}` under `[{own}]`?"),
        None => {
            let mut names: Vec<_> = here().map(|key| key.place().1.to_owned()).collect();
            names.extend(tables().filter(|_| table.is_empty()).map(|table| format!("[{table}]")));
            names.dedup();
            format!("the keys here are {}", names.join(", "))
        }
    };
    let place = if table.is_empty() { String::new() } else { format!(" under `[{table}]`") };
    format!("unknown key {}{place}; {hint}", quote(written))
}
