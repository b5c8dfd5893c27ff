//! Booleans and amounts, as the formats spell them.

use crate::text::quote;

pub(crate) fn boolean(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" | "" => Ok(false),
        _ => Err(format!("{} is neither `true` nor `false`", quote(text))),
    }
}

pub(crate) fn number(text: &str) -> Result<f64, String> {
    let digits = text.trim().replace('_', "");
    let number = if digits.is_empty() { Some(0.0) } else { digits.parse::<f64>().ok() };
    number.filter(|n| n.is_finite()).ok_or_else(|| format!("{} is not a number", quote(text)))
}

/// Docker's sizes, in which every unit is a power of 1024.
pub(crate) fn docker_bytes(text: &str) -> Result<f64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = lower[digits.len()..].trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|own| *own == unit);
    let bytes = number(digits).ok().zip(power).map(|(n, power)| n * 1024_f64.powi(power as i32));
    bytes.ok_or_else(|| format!("{} is not a size such as `512m`", quote(text)))
}

/// A Kubernetes quantity, in which letter case matters.
pub(crate) fn quantity(text: &str) -> Result<f64, String> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = &text[digits.len()..];
    let binary = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|own| *own == unit);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let scale = binary.map(|power| 1024_f64.powi(power as i32)).or_else(|| {
        decimal.iter().position(|own| *own == unit).map(|power| 1000_f64.powi(power as i32 - 3))
    });
    let amount = number(digits).ok().zip(scale).map(|(number, scale)| number * scale);
    amount.ok_or_else(|| format!("{} is not a quantity such as `512Mi` or `500m`", quote(text)))
}

/// At most three decimals.
pub(crate) fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
