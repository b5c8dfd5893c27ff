//! YAML and JSON as one kind of tree, in which every value knows its place.

pub(crate) mod json;
pub(crate) mod render;
pub(crate) mod yaml;

use std::rc::Rc;

use indexmap::IndexMap;

use crate::error::Result;
use crate::source::Source;
use crate::text::{Place, Text, quote};
use crate::workload::Fact;

pub(crate) type Map = IndexMap<Rc<str>, Node>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    pub value: Value,
    /// The value's span. In a mapping, the line is the key's.
    pub place: Place,
    pub tag: Tag,
    pub layout: Layout,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Value {
    #[default]
    Null,
    /// The two strings of a [`Text`].
    Scalar {
        value: Rc<str>,
        written: Rc<str>,
    },
    List(Vec<Node>),
    Map(Box<Map>),
}

/// The tags that Compose gives a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tag {
    #[default]
    None,
    Reset,
    Override,
}

/// How a value was written, for `harden`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    pub style: Style,
    pub origin: Origin,
    /// The span of its key, in a mapping.
    pub key: std::ops::Range<usize>,
    pub anchored: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Style {
    /// A scalar without quotes, or a collection in indented lines.
    #[default]
    Plain,
    /// In quotes, brackets or braces.
    Enclosed,
    /// A scalar after `|` or `>`.
    Lines,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    #[default]
    Own,
    /// `*name`. The span is the alias's, and the children's are the anchor's.
    Alias,
    /// It came through `<<`.
    Merged,
}

/// One step of the way into a tree.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Key(Rc<str>),
    Index(usize),
    /// The first item with this data, wherever other edits have moved it.
    Item(Box<Node>),
}

/// `path`, and then the keys in `dotted`.
pub(crate) fn below(path: &[Step], dotted: &str) -> Vec<Step> {
    let keys = dotted.split('.').filter(|key| !key.is_empty()).map(|key| Step::Key(key.into()));
    path.iter().cloned().chain(keys).collect()
}

/// A file's documents.
pub(crate) struct Parsed {
    pub documents: Vec<Node>,
    pub is_json: bool,
    /// The first key that repeats one in its mapping. The last of them counts.
    pub repeated: Option<Text>,
}

impl Parsed {
    /// For the formats whose own readers refuse a repeated key.
    pub fn without_repeats(self) -> Result<Self> {
        match &self.repeated {
            Some(key) => Err(key.place.error(format!("{} is given twice; keep one", quote(key)))),
            None => Ok(self),
        }
    }
}

pub(crate) fn parse(source: &Source) -> Result<Parsed> {
    let named_json = source.file_name().ends_with(".json");
    if !named_json && !source.text.trim_start().starts_with(['{', '[', '/']) {
        return yaml::parse(source);
    }
    // YAML may also start with a bracket.
    json::parse(source).or_else(|error| match named_json {
        true => Err(error),
        false => yaml::parse(source).map_err(|_| error),
    })
}

impl Node {
    pub fn new(value: Value, place: &Place) -> Self {
        Self { value, place: place.clone(), ..Self::default() }
    }

    pub fn of_text(text: &Text) -> Self {
        let value = Value::Scalar { value: text.value.clone(), written: text.written.clone() };
        Self::new(value, &text.place)
    }

    pub fn of_entries<K: Into<Rc<str>>>(
        entries: impl IntoIterator<Item = (K, Self)>,
        place: &Place,
    ) -> Self {
        let entries = entries.into_iter().map(|(key, node)| (key.into(), node));
        Self::new(Value::Map(Box::new(entries.collect())), place)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn as_map(&self) -> Option<&Map> {
        if let Value::Map(map) = &self.value { Some(map) } else { None }
    }

    pub fn as_map_mut(&mut self) -> Option<&mut Map> {
        if let Value::Map(map) = &mut self.value { Some(map) } else { None }
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        if let Value::List(items) = &self.value { Some(items) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Value::Scalar { value, .. } = &self.value { Some(value) } else { None }
    }

    /// The value under a path of keys with dots between them. Null counts as absent.
    pub fn get(&self, path: &str) -> Option<&Self> {
        let found = path.split('.').try_fold(self, |node, key| node.as_map()?.get(key));
        found.filter(|node| !node.is_null())
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.as_map_mut()?.get_mut(key).filter(|node| !node.is_null())
    }

    pub fn str(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_str()
    }

    /// Like [`Node::get`], but a value on the way that is no mapping is an error.
    pub fn find(&self, path: &str) -> Result<Option<&Self>> {
        let mut node = self;
        for key in path.split('.') {
            if node.is_null() {
                return Ok(None);
            }
            let wrong = || node.place.error(format!("expected a mapping, which may have `{key}`"));
            let Some(next) = node.as_map().ok_or_else(wrong)?.get(key) else { return Ok(None) };
            node = next;
        }
        Ok(Some(node).filter(|node| !node.is_null()))
    }

    pub fn to_text(&self) -> Result<Text> {
        match &self.value {
            Value::Scalar { value, written } => Ok(Text {
                value: value.clone(),
                written: written.clone(),
                place: self.place.clone(),
            }),
            Value::Null => Ok(Text::new("", &self.place)),
            _ => Err(self.place.error("expected a single value here, not a list or a mapping")),
        }
    }

    pub fn text(&self, path: &str) -> Result<Option<Text>> {
        self.find(path)?.map(Self::to_text).transpose()
    }

    pub fn list(&self, path: &str) -> Result<&[Self]> {
        let Some(node) = self.find(path)? else { return Ok(&[]) };
        node.as_list().ok_or_else(|| node.place.error(format!("`{path}` must be a list")))
    }

    /// A list, for which one value may stand.
    pub fn one_or_more(&self, path: &str) -> &[Self] {
        self.get(path).map_or(&[], |node| node.as_list().unwrap_or(std::slice::from_ref(node)))
    }

    pub fn texts(&self, path: &str) -> Result<Vec<Text>> {
        self.list(path)?.iter().map(Self::to_text).collect()
    }

    pub fn entries(&self, path: &str) -> Result<impl Iterator<Item = (&Rc<str>, &Self)>> {
        let wrong = |node: &Self| node.place.error(format!("`{path}` must be a mapping"));
        let map = self.find(path)?.map(|node| node.as_map().ok_or_else(|| wrong(node)));
        Ok(map.transpose()?.into_iter().flatten())
    }

    pub fn fact<T>(&self, path: &str, parse: fn(&str) -> Result<T, String>) -> Result<Fact<T>> {
        self.text(path)?.map_or(Ok(Fact::Unset), |text| Fact::parse(&text, parse))
    }

    /// Whether the boolean under `path` is known to be true.
    pub fn is_true(&self, path: &str) -> Result<bool> {
        Ok(self.fact(path, crate::units::boolean)?.is_true())
    }

    pub fn children(&self) -> impl DoubleEndedIterator<Item = &Self> {
        let values = self.as_map().into_iter().flat_map(Map::values);
        values.chain(self.as_list().unwrap_or_default())
    }

    /// What a copy costs, for [`crate::limits::VALUES`].
    pub fn weight(&self) -> usize {
        let bytes = self.as_str().map_or(0, str::len) + self.layout.key.len();
        1 + bytes / 64 + self.children().map(Self::weight).sum::<usize>()
    }

    pub fn height(&self) -> usize {
        self.children().map(|child| 1 + child.height()).max().unwrap_or(0)
    }

    /// Whether both hold the same data, wherever and however it was written.
    pub fn same(&self, other: &Self) -> bool {
        match (&self.value, &other.value) {
            (Value::List(own), Value::List(theirs)) => {
                own.len() == theirs.len() && own.iter().zip(theirs).all(|(a, b)| a.same(b))
            }
            (Value::Map(own), Value::Map(theirs)) => {
                own.len() == theirs.len()
                    && own.iter().all(|(key, a)| theirs.get(key).is_some_and(|b| a.same(b)))
            }
            (Value::Null, Value::Null) => true,
            _ => self.as_str().is_some() && self.as_str() == other.as_str(),
        }
    }

    /// Calls `change` on every scalar that is not a key.
    pub fn change_scalars(&mut self, change: &mut impl FnMut(Text) -> Result<Text>) -> Result<()> {
        match &mut self.value {
            Value::Null => Ok(()),
            Value::List(items) => items.iter_mut().try_for_each(|item| item.change_scalars(change)),
            Value::Map(map) => map.values_mut().try_for_each(|node| node.change_scalars(change)),
            Value::Scalar { .. } => {
                let Text { value, written, .. } = change(self.to_text()?)?;
                self.value = Value::Scalar { value, written };
                Ok(())
            }
        }
    }

    /// Lowers the case of keys, for the formats that Go's JSON decoder reads without regard to it.
    /// The keys of the mappings named in `except` are data, and stay.
    pub fn fold_keys(&mut self, except: &[&str]) -> Result<()> {
        match &mut self.value {
            Value::List(items) => items.iter_mut().try_for_each(|item| item.fold_keys(except)),
            Value::Map(map) => {
                std::mem::take(&mut **map).into_iter().try_for_each(|(key, mut node)| {
                    // The decoder also takes the long s for an s.
                    let key = key.to_lowercase().replace('ſ', "s");
                    if !except.contains(&key.as_str()) {
                        node.fold_keys(except)?;
                    }
                    let place = node.place.clone();
                    match map.insert(key.into(), node) {
                        Some(_) => Err(place.error("this key is given twice; keep one")),
                        None => Ok(()),
                    }
                })
            }
            _ => Ok(()),
        }
    }
}
