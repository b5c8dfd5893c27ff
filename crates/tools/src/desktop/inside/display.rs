//! The driver's connection to the X server.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread::sleep;
use std::time::Duration;

use x11rb::connection::Connection;
use x11rb::protocol::xproto::{
    AtomEnum, BUTTON_PRESS_EVENT, BUTTON_RELEASE_EVENT, ConnectionExt as _, ImageFormat,
    KeyButMask, MOTION_NOTIFY_EVENT, Window,
};
use x11rb::protocol::xtest::ConnectionExt as _;
use x11rb::rust_connection::{DefaultStream, RustConnection};

use super::keyboard::Keyboard;
use super::picture::Picture;
use super::{Outcome, quiet};
use crate::desktop::geometry::{Point, Region};
use crate::desktop::protocol::Step;
use crate::desktop::{NUMBER, SOCKETS, keys};

/// Between two characters. A page that acts on each key loses some when they come all at once.
const KEYSTROKE: Duration = Duration::from_millis(5);

/// An abstract socket belongs to the network namespace, so no mount can make it the host's.
pub fn connect() -> Outcome<(RustConnection, Window)> {
    let address = SocketAddr::from_abstract_name(format!("{SOCKETS}/X{NUMBER}"))?;
    let (stream, _) = DefaultStream::from_unix_stream(UnixStream::connect_addr(&address)?)?;
    let connection = RustConnection::connect_to_stream(stream, 0)?;
    let root = connection.setup().roots[0].root;
    Ok((connection, root))
}

pub struct Display {
    connection: RustConnection,
    root: Window,
    keyboard: Keyboard,
}

impl Display {
    /// Fails until there is a window manager, without which no window would get the keys.
    pub fn open() -> Outcome<Self> {
        let (connection, root) = connect()?;
        let name = connection.intern_atom(false, b"_NET_SUPPORTING_WM_CHECK")?.reply()?.atom;
        if connection
            .get_property(false, root, name, AtomEnum::ANY, 0, 1)?
            .reply()?
            .value
            .is_empty()
        {
            return Err("there is no window manager".into());
        }
        // Input goes on while the window manager holds the server, as it may during a drag.
        connection.xtest_grab_control(true)?;
        Ok(Self { keyboard: Keyboard::read(&connection)?, connection, root })
    }

    /// It also waits for the server to have taken all that was sent.
    pub fn pointer(&self) -> Outcome<Point> {
        let found = self.connection.query_pointer(self.root)?.reply()?;
        Ok([found.root_x, found.root_y].map(|it| it.max(0).unsigned_abs()))
    }

    pub fn perform(&mut self, steps: &[Step]) -> Outcome<Point> {
        for step in steps {
            match *step {
                Step::Move(place) => self.fake(MOTION_NOTIFY_EVENT, 0, place)?,
                Step::Press(button) => self.fake(BUTTON_PRESS_EVENT, button, [0, 0])?,
                Step::Release(button) => self.fake(BUTTON_RELEASE_EVENT, button, [0, 0])?,
                Step::KeyDown(key) => self.keyboard.press(&self.connection, key)?,
                Step::KeyUp(key) => self.keyboard.release(&self.connection, key)?,
                Step::Type(ref text) => self.write(text)?,
                Step::Settle => quiet::wait(&self.connection, quiet::BRIEFLY)?,
                Step::Dwell => quiet::wait(&self.connection, quiet::A_CLICK)?,
            }
        }
        self.pointer()
    }

    fn fake(&self, event: u8, detail: u8, [x, y]: Point) -> Outcome<()> {
        self.connection.xtest_fake_input(
            event,
            detail,
            0,
            self.root,
            x.try_into()?,
            y.try_into()?,
            0,
        )?;
        Ok(())
    }

    fn write(&mut self, text: &str) -> Outcome<()> {
        let state = self.connection.query_pointer(self.root)?.reply()?.mask;
        let lock = state.contains(KeyButMask::LOCK).then_some(keys::CAPS_LOCK);
        for key in lock.into_iter().chain(text.chars().filter_map(keys::of_character)).chain(lock) {
            // The two go out together, or a delay between them would make the key repeat.
            self.keyboard.press(&self.connection, key)?;
            self.keyboard.release(&self.connection, key)?;
            self.connection.flush()?;
            sleep(KEYSTROKE);
        }
        Ok(())
    }

    pub fn capture(&self, region: Region, size: Point, pointer: bool) -> Outcome<Vec<u8>> {
        let (Region { corner: [x, y], size: [width, height] }, all) = (region, u32::MAX);
        let (x, y, format) = (x.try_into()?, y.try_into()?, ImageFormat::Z_PIXMAP);
        let image =
            self.connection.get_image(format, self.root, x, y, width, height, all)?.reply()?;
        let mut picture = Picture::new(image.data, region.size)?;
        if pointer {
            picture.draw_pointer(self.pointer()?);
        }
        Ok(picture.scaled(size).into_rgb())
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        _ = self.keyboard.release_all(&self.connection).and_then(|()| self.pointer());
    }
}
