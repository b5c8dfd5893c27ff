//! What each action does, as the programs on the desktop see it.

use std::thread;

use bulkhead_tools::Error;
use bulkhead_tools::toolbox::Cancel;
use serde_json::json;

use crate::rig::{Desk, TOOLS};
use crate::support::eventually;

const XEV: &str = "stdbuf -oL xev -geometry 600x400+0+0 -event keyboard -event button >events";

/// The presses and releases that `xev` has had, as `+1@x,y` and `-Return`.
fn events(desk: &Desk) -> Vec<String> {
    let (log, mut all) = (desk.host.read("events"), Vec::<String>::new());
    for event in log.split("\n\n") {
        let part = |start: &str, end: char| Some(event.split_once(start)?.1.split_once(end)?.0);
        let sign = if event.contains("Press event") { '+' } else { '-' };
        let key = part("(keysym ", ')').and_then(|it| Some(it.split_once(' ')?.1.to_owned()));
        let button = || Some(format!("{}@{}", part(", button ", ',')?, part("root:(", ')')?));
        all.extend(key.or_else(button).map(|what| format!("{sign}{what}")));
    }
    all
}

#[test]
fn every_action_of_the_mouse_and_the_keys_reaches_a_window() {
    let desk = Desk::new(TOOLS);
    desk.open("Event Tester", XEV);
    let mut expected = Vec::new();
    for (input, seen) in [
        (json!({"action": "left_click", "coordinate": [200, 200]}), "+1@200,200 -1@200,200"),
        (json!({"action": "mouse_move", "coordinate": [99, 150]}), ""),
        (json!({"action": "right_click"}), "+3@99,150 -3@99,150"),
        (
            json!({"action": "middle_click", "text": "ctrl+shift"}),
            "+Control_L +Shift_L +2@99,150 -2@99,150 -Shift_L -Control_L",
        ),
        (json!({"action": "double_click"}), &"+1@99,150 -1@99,150 ".repeat(2)),
        (json!({"action": "triple_click"}), &"+1@99,150 -1@99,150 ".repeat(3)),
        (json!({"action": "left_mouse_down"}), "+1@99,150"),
        (json!({"action": "mouse_move", "coordinate": [300, 300]}), ""),
        (json!({"action": "left_mouse_up"}), "-1@300,300"),
        (json!({"action": "left_click_drag", "coordinate": [400, 300]}), "+1@300,300 -1@400,300"),
        (
            json!({"action": "left_click_drag", "start_coordinate": [150, 160], "coordinate": [90, 99], "text": "alt"}),
            "+Alt_L +1@150,160 -1@90,99 -Alt_L",
        ),
        (
            json!({"action": "scroll", "scroll_direction": "down", "scroll_amount": 2}),
            &"+5@90,99 -5@90,99 ".repeat(2),
        ),
        (
            json!({"action": "scroll", "scroll_direction": "left", "scroll_amount": 1, "coordinate": [91, 99]}),
            "+6@91,99 -6@91,99",
        ),
        (json!({"action": "key", "text": "page_down", "repeat": 2}), "+Next -Next +Next -Next"),
        (
            json!({"action": "key", "text": "ctrl+plus"}),
            "+Control_L +Shift_L +plus -plus -Shift_L -Control_L",
        ),
        (json!({"action": "hold_key", "text": "shift", "duration": 0.1}), "+Shift_L -Shift_L"),
        (json!({"action": "wait", "duration": 0}), ""),
        (json!({"action": "type", "text": "é\r\n"}), "+eacute -eacute +Return -Return"),
    ] {
        assert_eq!(desk.act(input).text(), "OK");
        expected.extend(seen.split_whitespace().map(String::from));
    }
    eventually("the last key is there", || events(&desk).last() == expected.last());
    assert_eq!(events(&desk), expected);
    assert_eq!(desk.act(json!({"action": "cursor_position"})).text(), "X=91,Y=99");

    let cancel = Cancel::new();
    thread::scope(|scope| {
        let hold = json!({"action": "hold_key", "text": "ctrl", "duration": 300});
        let call = scope.spawn(|| desk.tools.call("computer", hold, &cancel));
        let _guard = cancel.on_drop();
        eventually("the key is down", || events(&desk).last().unwrap() == "+Control_L");
        cancel.cancel();
        assert!(matches!(call.join().unwrap(), Err(Error::Cancelled)));
    });
    eventually("the key is up", || events(&desk).last().unwrap() == "-Control_L");
}

#[test]
fn any_text_is_typed_as_it_is_also_with_caps_lock_on() {
    let desk = Desk::new(TOOLS);
    desk.open("note", "xterm -T note -geometry +0+0 -e sh -c 'cat >typed; mv typed note'");
    // These are several times more than the keyboard has spare keys.
    let han: String = ('一'..).take(70).collect();
    let ascii: String = (' '..='~').collect();
    let text = format!("{ascii}\n\tGrüße, ÉÑ Привет € 🙂\n{han}\n");
    desk.act(json!({"action": "left_click", "coordinate": [200, 200]}));
    desk.act(json!({"action": "key", "text": "Caps_Lock"}));
    desk.act(json!({"action": "type", "text": text}));
    desk.act(json!({"action": "key", "text": "ctrl+d"}));
    eventually("the file is saved", || desk.host.path("note").exists());
    assert_eq!(desk.host.read("note"), text);
}

#[test]
fn a_large_screen_is_scaled_in_both_directions() {
    const RED: [u8; 3] = [255, 0, 0];
    let desk = Desk::new(&format!("{TOOLS} --screen 2560x1600"));
    let listed = desk.tools.list().into_iter().find(|tool| tool.name == "computer").unwrap();
    assert_eq!(listed.schema["x-display"], json!({"width": 1280, "height": 800, "number": 1}));
    desk.open("red", "xterm -T red -bg red -geometry 60x20+1200+800");
    desk.open("Event Tester", XEV);
    eventually("the window is drawn", || desk.screenshot().at(700, 500) == RED);
    let whole = desk.screenshot();
    assert!(whole.size == [1280, 800] && whole.at(590, 500) != RED);

    let zoomed = desk.picture(json!({"action": "zoom", "region": [550, 480, 650, 505]}));
    assert!(zoomed.size == [1280, 320] && zoomed.at(600, 160) != RED && zoomed.at(720, 160) == RED);

    desk.act(json!({"action": "left_click", "coordinate": [100, 120]}));
    eventually("the click is there", || events(&desk).contains(&"+1@201,241".into()));
    assert_eq!(desk.act(json!({"action": "cursor_position"})).text(), "X=100,Y=120");
}
