//! Reads key names, as `xdotool` spells them and as models do, into X's keysyms.

pub const SHIFT: u32 = 0xffe1;
pub const CAPS_LOCK: u32 = 0xffe5;
/// A character beyond Latin-1 is this plus its code point.
pub const UNICODE: u32 = 0x0100_0000;
const RETURN: u32 = 0xff0d;
const TAB: u32 = 0xff09;
const F1: u32 = 0xffbe;
const KEYPAD_0: u32 = 0xffb0;
/// In one combination.
const MOST_KEYS: usize = 8;

/// In lower case and without `_`, with spaces between the names of one key.
#[rustfmt::skip]
const KEYS: &[(&str, u32)] = &[
    ("shift shiftl", SHIFT), ("shiftr", 0xffe2), ("ctrl control controll ctrll", 0xffe3),
    ("controlr ctrlr", 0xffe4), ("alt altl option", 0xffe9), ("altr", 0xffea),
    ("super superl win windows cmd command meta metal", 0xffeb), ("superr metar", 0xffec),
    ("altgr isolevel3shift", 0xfe03), ("capslock", CAPS_LOCK), ("numlock", 0xff7f),
    ("scrolllock", 0xff14), ("return enter", RETURN), ("tab", TAB), ("isolefttab", 0xfe20),
    ("escape esc", 0xff1b), ("backspace", 0xff08), ("delete del", 0xffff), ("insert ins", 0xff63),
    ("home", 0xff50), ("end", 0xff57), ("pageup prior pgup", 0xff55), ("pagedown next pgdn", 0xff56),
    ("left arrowleft", 0xff51), ("up arrowup", 0xff52), ("right arrowright", 0xff53),
    ("down arrowdown", 0xff54), ("menu contextmenu", 0xff67), ("print printscreen", 0xff61),
    ("pause", 0xff13), ("break", 0xff6b), ("kpenter", 0xff8d), ("kpmultiply", 0xffaa),
    ("kpadd", 0xffab), ("kpsubtract", 0xffad), ("kpdecimal", 0xffae), ("kpdivide", 0xffaf),
    ("xf86back", 0x1008_ff26), ("xf86forward", 0x1008_ff27), ("xf86reload", 0x1008_ff73),
];

/// X's names for the characters of [`SIGNS`], in their order.
const SIGN_NAMES: &str = "space exclam quotedbl numbersign dollar percent ampersand apostrophe \
    parenleft parenright asterisk plus comma minus period slash colon semicolon less equal greater \
    question at bracketleft backslash bracketright asciicircum underscore grave braceleft bar \
    braceright asciitilde";
const SIGNS: &str = " !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";

/// The key that types a character, if any does.
pub fn of_character(character: char) -> Option<u32> {
    match character {
        '\n' | '\r' => Some(RETURN),
        '\t' => Some(TAB),
        _ if character.is_control() => None,
        '\0'..='\u{ff}' => Some(character.into()),
        _ => Some(UNICODE + u32::from(character)),
    }
}

/// Combinations such as `ctrl+s`, with spaces between them. The error is the part that is no key.
pub fn sequence(text: &str) -> Result<Vec<Vec<u32>>, String> {
    if text.trim().is_empty() {
        let keys = text.chars().next().and_then(of_character);
        return keys.map(|key| vec![vec![key]]).ok_or_else(String::new);
    }
    text.replace(" + ", "+").split_whitespace().map(combination).collect()
}

fn combination(text: &str) -> Result<Vec<u32>, String> {
    // A `+` where a key belongs is that key.
    let names: Vec<_> = match text.strip_suffix('+') {
        Some("") => vec!["+"],
        Some(rest) if rest.ends_with('+') => rest.split_terminator('+').chain(["+"]).collect(),
        _ => text.split('+').collect(),
    };
    if names.len() > MOST_KEYS {
        return Err(text.into());
    }
    names.iter().map(|name| key(name, names.len() == 1).ok_or_else(|| (*name).into())).collect()
}

/// `A` alone is a capital, but `ctrl+A` has no Shift in it.
fn key(name: &str, alone: bool) -> Option<u32> {
    let mut characters = name.chars();
    if let (Some(only), None) = (characters.next(), characters.next()) {
        return of_character(if alone { only } else { only.to_ascii_lowercase() });
    }
    let name = name.to_ascii_lowercase().replace(['_', '-'], "");
    let number = |prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
    let named = KEYS.iter().find(|(names, _)| names.split(' ').any(|own| own == name));
    let sign = || SIGN_NAMES.split(' ').zip(SIGNS.chars()).find(|(own, _)| *own == name);
    named
        .map(|(_, key)| *key)
        .or_else(|| sign().map(|(_, sign)| sign.into()))
        .or_else(|| number("f").filter(|it| (1..=24).contains(it)).map(|it| F1 + it - 1))
        .or_else(|| number("kp").filter(|it| *it <= 9).map(|it| KEYPAD_0 + it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_case_and_in_their_usual_spellings() {
        const CTRL: u32 = 0xffe3;
        assert_eq!(SIGN_NAMES.split(' ').count(), SIGNS.len());
        for (text, keys) in [
            ("Return", &[RETURN][..]),
            ("PAGE_DOWN", &[0xff56]),
            ("ctrl+S", &[CTRL, 0x73]),
            ("Ctrl + Shift + Escape", &[CTRL, SHIFT, 0xff1b]),
            ("S", &[0x53]),
            ("ctrl++", &[CTRL, 0x2b]),
            ("ctrl+minus", &[CTRL, 0x2d]),
            ("ctrl+-", &[CTRL, 0x2d]),
            ("+", &[0x2b]),
            (" ", &[0x20]),
            ("asciitilde", &[0x7e]),
            ("F12", &[0xffc9]),
            ("KP_7", &[0xffb7]),
            ("é", &[0xe9]),
            ("日", &[0x0100_65e5]),
        ] {
            assert_eq!(sequence(text), Ok(vec![keys.to_vec()]), "{text}");
        }
        assert_eq!(sequence("ctrl+a BackSpace").unwrap().len(), 2);
        for (text, part) in [("ctrl+nope", "nope"), ("F25", "F25"), ("ctrl+", ""), ("", "")] {
            assert_eq!(sequence(text), Err(part.into()), "{text}");
        }
    }
}
