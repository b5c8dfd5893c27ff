//! What a driver is asked. Each request is one line of JSON, and is answered by one [`Reply`].

use serde::{Deserialize, Serialize};

use super::geometry::{Point, Region};

/// The pointer's place, or what went wrong.
pub type Reply = Result<Point, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Fails if a program that the desktop needs is missing.
    Check,
    /// Fails until the desktop is up.
    Connect,
    /// Keys that are left down come up when the driver's input ends.
    Input(Vec<Step>),
    /// After the reply come three bytes for each pixel of `size`.
    Capture { region: Region, size: Point, pointer: bool },
    /// Makes the driver end by itself once nothing has been asked for so many seconds.
    EndAfter(u8),
}

/// Places are in the screen's own pixels, and keys are X's keysyms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Move(Point),
    Press(u8),
    Release(u8),
    KeyDown(u32),
    KeyUp(u32),
    Type(String),
    /// Lets programs act on what came before.
    Settle,
    /// The same, but for less time than would make a click a long press.
    Dwell,
}
