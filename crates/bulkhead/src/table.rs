//! Lists in columns.

use std::time::{Duration, SystemTime};

use crate::error::Error;
use crate::output::{print, shown};
use crate::show::duration;

/// Prints `rows` under `titles`. Any cell may hold a sandbox's text.
pub fn print_table<const N: usize>(titles: [&str; N], rows: Vec<[String; N]>) -> Result<(), Error> {
    let rows =
        [titles.map(String::from)].into_iter().chain(rows.into_iter().map(|row| row.map(shown)));
    let rows: Vec<_> = rows.collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    print(rows.iter().map(line).collect::<Vec<_>>().join("\n"))
}

/// A length of time in its largest unit, such as `3h`.
pub fn roughly(time: Duration) -> String {
    let seconds = time.as_secs().max(1);
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= *unit).unwrap_or(1);
    duration(Duration::from_secs(seconds / unit * unit))
}

/// Seconds since 1970.
pub fn unix(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}
