//! Presses the key for any keysym. One that the layout lacks is put on a key that has no meaning.

use x11rb::connection::Connection;
use x11rb::protocol::xproto::{ConnectionExt as _, KEY_PRESS_EVENT, KEY_RELEASE_EVENT, Keycode};
use x11rb::protocol::xtest::ConnectionExt as _;
use x11rb::rust_connection::RustConnection;

use super::{Outcome, quiet};
use crate::desktop::keys::{SHIFT, UNICODE};

pub struct Keyboard {
    /// Each key, with its keysyms without and with Shift.
    layout: Vec<(Keycode, [u32; 2])>,
    /// The keys that have no meaning, or one that a driver gave them.
    spare: Vec<Keycode>,
    /// Those of them for which no program still has a press to read.
    free: Vec<Keycode>,
    /// The keysyms that are down, each with the keys that were pressed for it.
    down: Vec<(u32, Vec<Keycode>)>,
}

impl Keyboard {
    pub fn read(connection: &RustConnection) -> Outcome<Self> {
        let (first, last) = (connection.setup().min_keycode, connection.setup().max_keycode);
        let map = connection.get_keyboard_mapping(first, last - first + 1)?.reply()?;
        let rows = map.keysyms.chunks_exact(usize::from(map.keysyms_per_keycode).max(2));
        let layout: Vec<_> = (first..=last).zip(rows.map(|row| [row[0], row[1]])).collect();
        // Toolkits take the first keycode for none.
        let those = |wanted: fn([u32; 2]) -> bool| {
            layout.iter().skip(1).filter(|(_, row)| wanted(*row)).map(|(code, _)| *code).collect()
        };
        let free = those(|row| row == [0, 0]);
        let spare = those(|[plain, shifted]| {
            plain == shifted && matches!(plain, 0 | 0xa0..=0xff | UNICODE..0x0111_0000)
        });
        Ok(Self { layout, spare, free, down: Vec::new() })
    }

    pub fn press(&mut self, connection: &RustConnection, keysym: u32) -> Outcome<()> {
        let find = |level: usize, keysym| {
            self.layout.iter().find(|(_, row)| row[level] == keysym).map(|(code, _)| *code)
        };
        let codes = match (find(0, keysym), find(1, keysym).zip(find(0, SHIFT))) {
            (Some(code), _) => vec![code],
            (_, Some((code, _))) if self.down.iter().any(|(held, _)| *held == SHIFT) => vec![code],
            (_, Some((code, shift))) => vec![shift, code],
            _ => vec![self.bind(connection, keysym)?],
        };
        self.free.retain(|code| !codes.contains(code));
        codes.iter().try_for_each(|code| fake(connection, KEY_PRESS_EVENT, *code))?;
        self.down.push((keysym, codes));
        Ok(())
    }

    pub fn release(&mut self, connection: &RustConnection, keysym: u32) -> Outcome<()> {
        let Some(at) = self.down.iter().rposition(|(held, _)| *held == keysym) else {
            return Ok(());
        };
        let (_, codes) = self.down.remove(at);
        codes.iter().rev().try_for_each(|code| fake(connection, KEY_RELEASE_EVENT, *code))
    }

    pub fn release_all(&mut self, connection: &RustConnection) -> Outcome<()> {
        while let Some((keysym, _)) = self.down.last() {
            self.release(connection, *keysym)?;
        }
        Ok(())
    }

    /// A program looks a key's meaning up when it gets to the press, which may be much later. So a
    /// key keeps its meaning until all spare ones are used, and the programs have caught up.
    fn bind(&mut self, connection: &RustConnection, keysym: u32) -> Outcome<Keycode> {
        if self.free.is_empty() {
            quiet::wait(connection, quiet::FULLY)?;
            self.free.clone_from(&self.spare);
        }
        let code = self.free.pop().ok_or("the keyboard's layout has no spare key")?;
        connection.change_keyboard_mapping(1, code, 2, &[keysym; 2])?.check()?;
        self.layout.iter_mut().filter(|(own, _)| *own == code).for_each(|key| key.1 = [keysym; 2]);
        Ok(code)
    }
}

fn fake(connection: &RustConnection, event: u8, code: Keycode) -> Outcome<()> {
    connection.xtest_fake_input(event, code, 0, x11rb::NONE, 0, 0, 0)?;
    Ok(())
}
