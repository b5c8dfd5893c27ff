//! Sizes, durations and counts. The arithmetic is exact, so `0.15` is 150 thousandths.

use std::time::Duration;

use crate::error::quote;
use crate::words;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const DAY_MS: u64 = 86_400_000;

/// The largest size, 1 PiB.
pub(crate) const MAX_SIZE: u64 = 1 << 50;

/// What one kind of amount may be.
struct Range {
    least: (u64, &'static str),
    most: (u64, &'static str),
    example: &'static str,
}

impl Range {
    const fn of_size(least: u64, shown: &'static str) -> Self {
        Self {
            least: (least, shown),
            most: (MAX_SIZE, "1024T"),
            example: "a size such as 384M or 1.5G",
        }
    }

    /// Reads `text` with `parse` and checks the result. `None` is a lifted limit.
    fn read(&self, text: &str, parse: fn(&str) -> Option<u128>) -> Result<Option<u64>, String> {
        let text = text.trim();
        if ["none", "unlimited", "max"].iter().any(|word| words::same(text, word)) {
            return Ok(None);
        }
        let (shown, lift) = (quote(text), "`none` lifts the limit");
        match parse(&text.to_ascii_lowercase()) {
            None if text.starts_with('-') => Err(format!("{shown} is negative; {lift}")),
            None => Err(format!("{shown} is not {}; {lift}", self.example)),
            Some(value) if value < self.least.0.into() => {
                Err(format!("{shown} is below the minimum of {}; {lift}", self.least.1))
            }
            Some(value) if value > self.most.0.into() => {
                Err(format!("{shown} is above the maximum of {}; {lift}", self.most.1))
            }
            Some(value) => Ok(u64::try_from(value).ok()),
        }
    }

    fn count(&self, text: &str, parse: fn(&str) -> Option<u128>) -> Result<Option<u32>, String> {
        Ok(self.read(text, parse)?.map(|value| u32::try_from(value).unwrap_or(u32::MAX)))
    }

    fn size(&self, text: &str) -> Result<Option<u64>, String> {
        let bare = text.trim();
        if scale(bare, MIB).is_some_and(|mib| mib >= self.least.0.into())
            && scale(bare, 1).is_some_and(|bytes| bytes < self.least.0.into())
        {
            let shown = quote(bare);
            return Err(format!(
                "{shown} has no unit, so it counts bytes; did you mean `{bare}M`?"
            ));
        }
        self.read(text, bytes)
    }
}

pub(crate) fn memory(text: &str) -> Result<Option<u64>, String> {
    Range::of_size(4 * MIB, "4M").size(text)
}

pub(crate) fn any_size(text: &str) -> Result<Option<u64>, String> {
    Range::of_size(1, "1").size(text)
}

pub(crate) fn tmpfs(text: &str) -> Result<Option<u64>, String> {
    Range::of_size(64 * KIB, "64K").size(text)
}

pub(crate) fn disk(text: &str) -> Result<Option<u64>, String> {
    Range::of_size(MIB, "1M").size(text)
}

/// Bytes a second.
pub(crate) fn rate(text: &str) -> Result<Option<u64>, String> {
    let text = text.trim();
    let size = text.strip_suffix("/s").or_else(|| text.strip_suffix("/S")).unwrap_or(text);
    Range::of_size(16 * KIB, "16K").size(size)
}

/// Thousandths of a core.
pub(crate) fn cpus(text: &str) -> Result<Option<u32>, String> {
    let example = "a number of cores such as 0.5 or 2";
    Range { least: (10, "0.01"), most: (4_096_000, "4096"), example }
        .count(text, |text| text.strip_suffix('m').map_or_else(|| scale(text, 1000), whole))
}

pub(crate) fn cpu_weight(text: &str) -> Result<Option<u32>, String> {
    Range { least: (1, "1"), most: (10_000, "10000"), example: "a whole number" }.count(text, whole)
}

pub(crate) fn pids(text: &str) -> Result<Option<u32>, String> {
    // The least is init and the command. The most is the kernel's own ceiling.
    Range { least: (2, "2"), most: (1 << 22, "4194304"), example: "a whole number" }
        .count(text, whole)
}

pub(crate) fn timeout(text: &str) -> Result<Option<Duration>, String> {
    let example = "a duration such as 30s, 1m30s or 500ms";
    let range = Range { least: (1, "1ms"), most: (365 * DAY_MS, "365d"), example };
    Ok(range.read(text, milliseconds)?.map(Duration::from_millis))
}

fn bytes(text: &str) -> Option<u128> {
    let (number, unit) = split_number(text);
    let power = match unit {
        "" | "b" => 0,
        _ => {
            let (prefix, rest) = unit.split_at_checked(1)?;
            matches!(rest, "" | "b" | "i" | "ib").then_some(1 + "kmgtp".find(prefix)?)?
        }
    };
    scale(number, 1 << (10 * power))
}

fn milliseconds(text: &str) -> Option<u128> {
    if let Some(bare) = scale(text, 1000) {
        return Some(bare);
    }
    let (mut rest, mut total, mut previous) = (text, 0_u128, u64::MAX);
    loop {
        let (number, tail) = split_number(rest);
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        let unit = match unit {
            "ms" => 1,
            "s" | "sec" | "secs" | "second" | "seconds" => 1000,
            "m" | "min" | "mins" | "minute" | "minutes" => 60_000,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000,
            "d" | "day" | "days" => DAY_MS,
            _ => return None,
        };
        // `1s1s` and `30s1m` are more likely slips than sums.
        if unit >= previous {
            return None;
        }
        total = total.saturating_add(scale(number, unit)?);
        (rest, previous) = (tail.trim_start(), unit);
        if rest.is_empty() {
            return Some(total);
        }
    }
}

fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

/// Plain digits. Too many saturate, so that the range check refuses them.
fn whole(text: &str) -> Option<u128> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| text.parse().unwrap_or(u128::MAX))
}

/// A decimal number times `unit`, rounded down.
fn scale(number: &str, unit: u64) -> Option<u128> {
    let (units, fraction) = match number.split_once('.') {
        None => (whole(number)?, "0"),
        Some(("", fraction)) => (0, fraction),
        Some((units, fraction)) => (whole(units)?, fraction),
    };
    whole(fraction)?;
    let unit = u128::from(unit);
    let part = fraction.bytes().rev().fold(0, |sum, d| (sum + u128::from(d - b'0') * unit) / 10);
    Some(units.saturating_mul(unit).saturating_add(part))
}
