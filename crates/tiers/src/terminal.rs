//! A terminal's modes and size, as data. The guest's terminal does the line editing, and the one
//! that the supervisor holds only carries bytes.

use std::io;
use std::os::fd::AsFd;

use rustix::termios::{
    ControlModes, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex as Code,
    Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};
use serde::{Deserialize, Serialize};

#[rustfmt::skip]
const CODES: [Code; 17] = [
    Code::VINTR, Code::VQUIT, Code::VERASE, Code::VKILL, Code::VEOF, Code::VTIME, Code::VMIN,
    Code::VSWTC, Code::VSTART, Code::VSTOP, Code::VSUSP, Code::VEOL, Code::VREPRINT,
    Code::VDISCARD, Code::VWERASE, Code::VLNEXT, Code::VEOL2,
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Modes([u32; 4], [u8; CODES.len()]);

impl Modes {
    /// Reads them, and leaves the terminal raw.
    pub fn take(terminal: impl AsFd) -> io::Result<Self> {
        let mut it = tcgetattr(&terminal)?;
        let flags = [
            it.input_modes.bits(),
            it.output_modes.bits(),
            it.control_modes.bits(),
            it.local_modes.bits(),
        ];
        let modes = Self(flags, CODES.map(|code| it.special_codes[code]));
        it.make_raw();
        tcsetattr(terminal, OptionalActions::Now, &it)?;
        Ok(modes)
    }

    pub fn apply(self, terminal: impl AsFd) -> io::Result<()> {
        let Self([input, output, control, local], codes) = self;
        let mut it = tcgetattr(&terminal)?;
        it.input_modes = InputModes::from_bits_retain(input);
        it.output_modes = OutputModes::from_bits_retain(output);
        it.control_modes = ControlModes::from_bits_retain(control);
        it.local_modes = LocalModes::from_bits_retain(local);
        CODES.into_iter().zip(codes).for_each(|(code, value)| it.special_codes[code] = value);
        Ok(tcsetattr(terminal, OptionalActions::Now, &it)?)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size([u16; 4]);

impl Size {
    pub fn of(terminal: impl AsFd) -> Option<Self> {
        let it = tcgetwinsize(terminal).ok()?;
        Some(Self([it.ws_row, it.ws_col, it.ws_xpixel, it.ws_ypixel]))
    }

    pub fn apply(self, terminal: impl AsFd) {
        let Self([ws_row, ws_col, ws_xpixel, ws_ypixel]) = self;
        _ = tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel });
    }
}
