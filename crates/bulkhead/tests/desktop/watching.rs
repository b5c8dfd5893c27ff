//! The live picture that the dashboard shows.

use serde_json::json;

use crate::rig::{Desk, Picture};
use crate::support::eventually;

fn look(desk: &Desk) -> Option<Picture> {
    desk.tools.screen().unwrap().map(|png| Picture::of(&png))
}

fn commands(desk: &Desk) -> usize {
    desk.host.outside("bulkhead audit show desk --kind command").clean().lines().count()
}

#[test]
fn watching_starts_nothing_and_is_one_command_in_the_log() {
    let desk = Desk::new("");
    desk.bash("true");
    assert!(look(&desk).is_none() && commands(&desk) == 1);

    desk.act(json!({"action": "mouse_move", "coordinate": [0, 0]}));
    let before = commands(&desk);
    assert_eq!(look(&desk).unwrap().size, [1280, 800]);
    for (colour, pixel) in [("red", [255, 0, 0]), ("blue", [0, 0, 255])] {
        desk.bash(&format!("xterm -bg {colour} -geometry +0+0 &"));
        eventually("the window shows", || look(&desk).unwrap().at(200, 200) == pixel);
    }
    assert_eq!(commands(&desk), before + 1);

    desk.kept.pause().unwrap();
    eventually("a paused sandbox shows nothing", || look(&desk).is_none());
    desk.kept.resume().unwrap();
    assert!(look(&desk).is_some());
}

#[test]
fn a_driver_that_floods_its_output_is_dropped() {
    let desk = Desk::new("--screen 320x240");
    desk.screenshot();
    assert!(look(&desk).is_some());
    desk.bash("(yes >/proc/$(pgrep -f -- -[-]desktop-driver)/fd/1; echo $? >/tmp/status) &");
    eventually("the flood has lost its reader", || {
        assert!(look(&desk).is_none_or(|picture| picture.size == [320, 240]));
        desk.bash("cat /tmp/status") == "141"
    });
    assert_eq!(desk.screenshot().size, [320, 240]);
}
