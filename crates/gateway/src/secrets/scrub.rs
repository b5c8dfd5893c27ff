//! Puts the handle back wherever a host echoes a value.

use std::io;
use std::rc::Rc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Match, MatchKind, Span, packed};
use bytes::Bytes;
use data_encoding::BASE64_NOPAD;
use zeroize::Zeroizing;

use super::Bound;

/// A shorter value's base64 would turn up in unrelated text.
const LEAST_FOR_BASE64: usize = 8;

/// One form of a value, and what the sandbox sees in its place.
#[derive(Clone, PartialEq, Eq)]
pub struct Echo {
    text: Zeroizing<String>,
    stand_in: String,
    /// Whether a body is sent without its length rather than have the stand-in cut or padded.
    must_be_exact: bool,
}

impl Echo {
    pub fn new(text: impl Into<String>, stand_in: impl Into<String>) -> Self {
        Self { text: Zeroizing::new(text.into()), stand_in: stand_in.into(), must_be_exact: true }
    }

    /// The value as it is, in a URL, in JSON, and in base64 at each of its three alignments.
    pub fn all_of(value: &str, handle: &str) -> Vec<Self> {
        let in_json = value.replace('\\', r"\\").replace('"', r#"\""#);
        // Escaping the handle in the same places keeps the length, and decodes to the handle.
        let like_value = handle.bytes().zip(value.bytes().chain(std::iter::repeat(b'a')));
        let in_url = like_value.map(|(own, other)| match super::swap::is_unreserved(other) {
            true => char::from(own).to_string(),
            false => format!("%{own:02X}"),
        });
        let mut encoded = vec![
            Self::new(super::swap::percent_encode(value.as_bytes()), in_url.collect::<String>()),
            Self::new(in_json.replace('/', r"\/"), handle),
            Self::new(in_json, handle),
        ];
        if value.len() >= LEAST_FOR_BASE64 {
            encoded.extend((0..3).map(|at| Self::new(base64_at(at, value), base64_at(at, handle))));
        }
        let mut all = vec![Self::new(value, handle)];
        for echo in encoded {
            if all.iter().all(|known| known.text != echo.text) {
                all.push(Self { must_be_exact: false, ..echo });
            }
        }
        all
    }
}

/// The base64 digits that depend on `text` alone, when `offset` other bytes come before it.
fn base64_at(offset: usize, text: &str) -> String {
    let shifted = Zeroizing::new([&[0; 2][..offset], text.as_bytes()].concat());
    let digits = Zeroizing::new(BASE64_NOPAD.encode(&shifted));
    digits[(offset * 8).div_ceil(6)..shifted.len() * 8 / 6].to_owned()
}

/// `AhoCorasick` picks its way to skip ahead by the letters in the values, and for some that is
/// several times slower. So it is used only where the vector search is not available.
enum Finder {
    Vector(packed::Searcher),
    Automaton(AhoCorasick),
}

impl Finder {
    fn new(echoes: &[Echo]) -> io::Result<Self> {
        let texts = || echoes.iter().map(|echo| echo.text.as_bytes());
        let mut vector =
            packed::Config::new().match_kind(packed::MatchKind::LeftmostLongest).builder();
        if let Some(searcher) = vector.extend(texts()).build() {
            return Ok(Self::Vector(searcher));
        }
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        builder.build(texts()).map(Self::Automaton).map_err(io::Error::other)
    }

    fn find(&self, bytes: &[u8], start: usize) -> Option<Match> {
        let span = Span { start, end: bytes.len() };
        match self {
            Self::Vector(searcher) => searcher.find_in(bytes, span),
            Self::Automaton(automaton) => {
                automaton.find(aho_corasick::Input::new(bytes).span(span))
            }
        }
    }
}

pub struct Needles {
    finder: Finder,
    echoes: Vec<Echo>,
    longest: usize,
}

/// Whether a replacement may change the length of what it is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Free,
    /// The stand-in is cut, or padded with `*`.
    Kept,
}

impl Needles {
    pub fn new(echoes: Vec<Echo>) -> io::Result<Self> {
        let longest = echoes.iter().map(|echo| echo.text.len()).max().unwrap_or(0);
        Ok(Self { finder: Finder::new(&echoes)?, echoes, longest })
    }

    /// Whether a body can keep its declared length and still show each handle whole.
    pub fn keep_length(&self) -> bool {
        self.echoes.iter().all(|it| !it.must_be_exact || it.text.len() == it.stand_in.len())
    }

    /// Whether `text`, whose letter case was lost, holds a value.
    pub fn are_in_folded(&self, text: &[u8]) -> bool {
        let texts = self.echoes.iter().map(|echo| echo.text.as_bytes());
        texts
            .filter(|echo| echo.len() >= LEAST_FOR_BASE64)
            .any(|echo| text.windows(echo.len()).any(|window| window.eq_ignore_ascii_case(echo)))
    }

    /// The whole of `bytes` with its echoes replaced, if it has any.
    pub fn replace(&self, bytes: &[u8], length: Length) -> Option<Vec<u8>> {
        let (mut out, done) = self.replace_before(bytes, bytes.len(), length)?;
        out.extend(&bytes[done..]);
        Some(out)
    }

    /// Replaces the echoes that start before `end`. Returns what leads up to the end of the last,
    /// and where that is in `bytes`.
    fn replace_before(&self, bytes: &[u8], end: usize, length: Length) -> Option<(Vec<u8>, usize)> {
        let (mut out, mut done) = (Vec::new(), 0);
        while let Some(found) = self.finder.find(bytes, done).filter(|found| found.start() < end) {
            out.extend(&bytes[done..found.start()]);
            let fitted = out.len() + found.len();
            out.extend(self.echoes[found.pattern().as_usize()].stand_in.as_bytes());
            if length == Length::Kept {
                out.resize(fitted, b'*');
            }
            done = found.end();
        }
        (done > 0).then_some((out, done))
    }

    /// Where the tail starts that more bytes could turn into an echo.
    fn open_tail(&self, bytes: &[u8], hold: Hold) -> usize {
        let earliest = bytes.len().saturating_sub(self.longest.saturating_sub(1));
        let begins_one = |at: &usize| {
            self.echoes.iter().any(|echo| echo.text.as_bytes().starts_with(&bytes[*at..]))
        };
        match hold {
            Hold::Nothing => bytes.len(),
            Hold::Beginning => (earliest..bytes.len()).find(begins_one).unwrap_or(bytes.len()),
            Hold::Line => {
                let control = bytes[earliest..].iter().rposition(u8::is_ascii_control);
                control.map_or(earliest, |at| earliest + at + 1)
            }
        }
    }
}

/// What is kept back from the end of a piece, in case the next one completes an echo.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    /// The unfinished line, up to a value's length. Since this does not depend on what the value
    /// is, the sandbox cannot test a guess at its beginning by watching where a stream is cut.
    Line,
    /// Only the beginning of an echo. For a stream that has paused.
    Beginning,
    /// Nothing: this is the end of a message.
    Nothing,
}

/// Replaces echoes in a stream, however it is cut into pieces.
pub struct Scrubber {
    bound: Rc<Bound>,
    length: Length,
    held: Bytes,
}

impl Scrubber {
    pub fn new(bound: &Rc<Bound>, length: Length) -> Self {
        Self { bound: bound.clone(), length, held: Bytes::new() }
    }

    pub fn holds_some(&self) -> bool {
        !self.held.is_empty()
    }

    /// Takes the next piece, and returns what can be passed on.
    pub fn push(&mut self, piece: Bytes, hold: Hold) -> io::Result<Bytes> {
        // A value that was rotated in since the stream began can be echoed on it too.
        let needles = self.bound.needles()?;
        let mut bytes =
            if self.held.is_empty() { piece } else { [&self.held[..], &piece].concat().into() };
        let end = needles.open_tail(&bytes, hold);
        let replaced = needles.replace_before(&bytes, end, self.length);
        let end = replaced.as_ref().map_or(end, |(_, done)| end.max(*done));
        self.held = Bytes::copy_from_slice(&bytes[end..]);
        bytes.truncate(end);
        Ok(replaced.map_or(bytes.clone(), |(mut out, done)| {
            out.extend(&bytes[done..]);
            out.into()
        }))
    }
}

#[cfg(test)]
pub mod tests {
    use data_encoding::BASE64;
    use proptest::prelude::*;

    use super::*;

    pub fn bound(value: &str, handle: &str) -> Rc<Bound> {
        let bound = Bound::default();
        Echo::all_of(value, handle).into_iter().for_each(|echo| bound.learn(echo));
        Rc::new(bound)
    }

    fn scrubbed(value: &str, handle: &str, text: &str, length: Length) -> String {
        let mut scrubber = Scrubber::new(&bound(value, handle), length);
        let out = scrubber.push(text.to_owned().into(), Hold::Nothing).unwrap();
        String::from_utf8(out.into()).unwrap()
    }

    #[test]
    fn encoded_echoes_are_found_too() {
        let free = |text: &str| scrubbed("made/up+\"value", "HANDLEHANDLEHH", text, Length::Free);
        assert_eq!(free("?k=made%2Fup%2B%22value&"), "?k=HAND%4CEH%41%4EDLEHH&");
        assert_eq!(free(r#""made\/up+\"value""#), r#""HANDLEHANDLEHH""#);
        for user in ["a:", "ab:", "abc:"] {
            let encoded = free(&BASE64.encode(format!("{user}made/up+\"value!").as_bytes()));
            let decoded = BASE64.decode(encoded.as_bytes()).unwrap();
            assert!(String::from_utf8_lossy(&decoded).contains("ANDLEHANDLEH"), "{user}");
        }
    }

    #[test]
    fn any_number_of_values_is_found_and_the_longest_wins() {
        for count in [2, 500] {
            let echoes = (0..count).map(|n| Echo::new(format!("made-up-{n}"), format!("<{n}>")));
            let mut echoes: Vec<_> = echoes.collect();
            echoes.push(Echo::new("made-up-1x", "<long>"));
            let text = "made-up-0made-up-1x made-up-1".repeat(9);
            let out = Needles::new(echoes).unwrap().replace(text.as_bytes(), Length::Free);
            assert_eq!(out.unwrap(), "<0><long> <1>".repeat(9).as_bytes());
        }
    }

    #[test]
    fn a_stand_in_is_fitted_where_the_length_is_fixed() {
        assert_eq!(scrubbed("abc", "HANDLE", "<abc>", Length::Free), "<HANDLE>");
        assert_eq!(scrubbed("abc", "HANDLE", "<abc>", Length::Kept), "<HAN>");
        assert_eq!(scrubbed("abcd", "HA", "<abcd>", Length::Kept), "<HA**>");
    }

    #[test]
    fn where_a_stream_is_cut_does_not_tell_a_right_guess_from_a_wrong_one() {
        let passed = |text: &'static str, hold| {
            let mut scrubber = Scrubber::new(&bound("made-up", "HANDLE!"), Length::Free);
            scrubber.push(text.into(), hold).unwrap().len()
        };
        assert_eq!(passed("guess: made", Hold::Line), passed("guess: mode", Hold::Line));
        assert_eq!(passed("data: made\n\n", Hold::Line), 12);
        assert_eq!((passed("a made", Hold::Beginning), passed("a mode", Hold::Beginning)), (2, 6));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_result_does_not_depend_on_the_pieces(
            text in "(abaab|ab|a|\n|x){0,30}",
            step in 1..9_usize,
            pauses: bool,
        ) {
            let mut scrubber = Scrubber::new(&bound("abaab", "<H>"), Length::Free);
            let hold = if pauses { Hold::Beginning } else { Hold::Line };
            let mut out = Vec::new();
            for piece in text.as_bytes().chunks(step) {
                out.extend(scrubber.push(piece.to_vec().into(), hold).unwrap());
            }
            out.extend(scrubber.push(Bytes::new(), Hold::Nothing).unwrap());
            prop_assert_eq!(String::from_utf8(out).unwrap(), text.replace("abaab", "<H>"));
        }
    }
}
