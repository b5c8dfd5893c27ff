//! Matches keys and fixed values as people spell them, and guesses at those that don't match.

use crate::error::quote;

/// Whether `written` is `word`, give or take letter case and `-` for `_`.
pub(crate) fn same(written: &str, word: &str) -> bool {
    let fold = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    written.bytes().map(fold).eq(word.bytes().map(fold))
}

/// The candidate that `written` most likely stands for. The first wins a tie.
pub(crate) fn nearest<'a, T>(
    written: &str,
    candidates: impl IntoIterator<Item = (&'a str, T)>,
) -> Option<T> {
    if written.len() > 64 {
        return None;
    }
    let written = written.to_ascii_lowercase().replace('-', "_");
    let mut best = (0.8, None);
    for (word, candidate) in candidates {
        let one_slip = word.len() > 2 && strsim::osa_distance(&written, word) == 1;
        let score = strsim::jaro_winkler(&written, word).max(if one_slip { 0.9 } else { 0.0 });
        if score > best.0 {
            best = (score, Some(candidate));
        }
    }
    best.1
}

/// The value that goes with the word that was written.
pub(crate) fn choose<T: Copy>(written: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let written = written.trim();
    if let Some((_, value)) = choices.iter().find(|(word, _)| same(written, word)) {
        return Ok(*value);
    }
    let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
    let guess = nearest(written, words.iter().map(|word| (*word, word)));
    let guess = guess.map(|word| format!("; did you mean `{word}`?")).unwrap_or_default();
    Err(format!("{} is not one of {}{guess}", quote(written), words.join(", ")))
}
