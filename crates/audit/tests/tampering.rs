//! Logs that are changed on disk, and what the verifier says.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use bulkhead_audit::Damage::{Added, Cut, Edited, Head, Removed, Reordered, Unsigned};
use bulkhead_audit::Verdict::{Closed, Crashed, Running, Tampered};
use bulkhead_audit::{Entry, Limits, Log, Reader, Store, Verdict, Verifier};
use bulkhead_plan::event::{Event, Kind};
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

fn store() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::at(folder.path().join("audit"));
    (folder, store)
}

fn five_records(store: &Store) -> (Log, Entry) {
    let log = store.create("job").unwrap();
    (1..=5).for_each(|n| log.note(&json!({"kind": "note", "text": format!("n{n}")})).unwrap());
    let entry = Entry::at(log.path()).unwrap();
    (log, entry)
}

/// The verdict on a log whose lines were changed. It is then put back.
fn after(verifier: &Verifier, log: &Entry, change: impl Fn(&mut Vec<String>)) -> Verdict {
    let whole = fs::read_to_string(&log.path).unwrap();
    let mut lines = whole.split_inclusive('\n').map(String::from).collect();
    change(&mut lines);
    fs::write(&log.path, lines.concat()).unwrap();
    let verdict = verifier.check(log).unwrap();
    fs::write(&log.path, whole).unwrap();
    verdict
}

#[test]
fn each_kind_of_change_is_named_with_its_record() {
    let (_folder, store) = store();
    for closed in [true, false] {
        let (log, entry) = five_records(&store);
        let last = if closed { log.close(&json!({"kind": "end"})).map(|_| 6).unwrap() } else { 5 };
        drop(log);
        let verifier = store.verifier().unwrap();
        let check = |change: &dyn Fn(&mut Vec<String>)| after(&verifier, &entry, change);
        assert_eq!(check(&|_| {}), if closed { Closed(6) } else { Crashed(5) });
        assert_eq!(check(&|all| all[3] = all[3].replace("n3", "n9")), Tampered(Edited(3)));
        assert_eq!(check(&|all| drop(all.remove(1))), Tampered(Removed(1)));
        assert_eq!(check(&|all| all.swap(2, 4)), Tampered(Reordered(2)));
        assert_eq!(check(&|all| all.insert(3, all[1].clone())), Tampered(Reordered(3)));
        assert_eq!(check(&|all| drop(all.pop())), Tampered(Cut(last)));
        assert_eq!(check(&|all| all.last_mut().unwrap().truncate(20)), Tampered(Cut(last)));
        assert_eq!(check(&|all| all.truncate(1)), Tampered(Cut(1)));
        assert_eq!(check(&|all| drop(all.remove(0))), Tampered(Head));
        assert_eq!(check(&|all| all.clear()), Tampered(Head));
        let forged = check(&|all| all.push("{}\n".into()));
        assert_eq!(forged, Tampered(if closed { Added(7) } else { Edited(6) }));
    }
}

#[test]
fn no_changed_byte_goes_unnoticed() {
    let (_folder, store) = store();
    let log = store.create("job").unwrap();
    log.close(&json!({"kind": "end"})).unwrap();
    let (entry, verifier) = (Entry::at(log.path()).unwrap(), store.verifier().unwrap());
    drop(log);
    let whole = fs::read(&entry.path).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        fs::write(&entry.path, changed).unwrap();
        assert!(matches!(verifier.check(&entry).unwrap(), Tampered(_)), "byte {at}");
    }
}

#[test]
fn a_recomputed_chain_is_caught_with_either_key() {
    let (_folder, store) = store();
    let (log, entry) = five_records(&store);
    let public = Verifier::from(store.public_key().unwrap());
    assert_eq!(public.check(&entry).unwrap(), Tampered(Unsigned));
    log.close(&json!({"kind": "end"})).unwrap();

    // This follows the documented format, and changes nothing where the text is the same.
    let rewrite = |text: &'static str| {
        let name = entry.path.file_name().unwrap().as_encoded_bytes();
        move |all: &mut Vec<String>| {
            let mut hash = digest(&SHA256, name);
            for line in &mut all[1..] {
                let changed = line.replace("n3", text);
                let (body, tail) = changed.split_once(r#","hash":""#).unwrap();
                hash = digest(&SHA256, &[hash.as_ref(), body.as_bytes()].concat());
                *line =
                    format!(r#"{body},"hash":"{}{}"#, HEXLOWER.encode(hash.as_ref()), &tail[64..]);
            }
        }
    };
    assert_eq!(after(&public, &entry, rewrite("n3")), Closed(6));
    assert_eq!(after(&public, &entry, rewrite("n9")), Tampered(Head));
    assert_eq!(after(&store.verifier().unwrap(), &entry, rewrite("n9")), Tampered(Edited(3)));
}

#[test]
fn a_log_under_another_name_or_key_is_not_accepted() {
    let ((_one, store), (_two, other)) = (store(), store());
    let (log, entry) = five_records(&store);
    log.close(&json!({"kind": "end"})).unwrap();
    assert_eq!(Verifier::from(other.public_key().unwrap()).check(&entry).unwrap(), Tampered(Head));
    let renamed = entry.path.with_file_name("other@1.jsonl");
    fs::rename(&entry.path, &renamed).unwrap();
    assert_eq!(
        store.verifier().unwrap().check(&Entry::at(renamed).unwrap()).unwrap(),
        Tampered(Head)
    );
}

#[test]
fn a_kill_between_any_two_writes_is_a_crash() {
    let (_folder, store) = store();
    let (log, entry) = five_records(&store);
    let verifier = store.verifier().unwrap();
    assert_eq!(verifier.check(&entry).unwrap(), Running(5));
    let old_head =
        fs::read_to_string(&entry.path).unwrap().split_inclusive('\n').next().unwrap().to_owned();
    log.note(&json!({"kind": "note"})).unwrap();
    drop(log);
    assert_eq!(after(&verifier, &entry, |all| all[0].clone_from(&old_head)), Crashed(6));
    assert_eq!(after(&verifier, &entry, |all| all.push(r#"{"v":1,"se"#.into())), Crashed(6));
}

#[test]
fn a_full_log_takes_no_event_but_can_be_closed() {
    let (_folder, store) = store();
    let mut limits = Limits::default();
    limits.each_bytes = Some(4096);
    store.set_limits(limits).unwrap();
    let log = store.create("job").unwrap();
    let written = (0..100).take_while(|_| log.event(&Event::new(Kind::Close)).is_ok()).count();
    assert!((10..30).contains(&written), "{written}");
    log.close(&json!({"kind": "end"})).unwrap();
    let verdict = store.verifier().unwrap().check(&store.list().unwrap()[0]).unwrap();
    assert_eq!(verdict, Closed(written as u64 + 1));
}

#[test]
fn old_logs_and_the_oldest_beyond_the_total_go_unless_they_are_running() {
    let (_folder, store) = store();
    let aged = |name: &str, days: u32| {
        let log = store.create(name).unwrap();
        log.note(&json!({"kind": "note", "text": "x".repeat(60_000)})).unwrap();
        let file = File::options().write(true).open(log.path()).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_hours(24) * days).unwrap();
        log
    };
    let _running = aged("running", 90);
    drop([aged("stale", 31), aged("older", 20), aged("newer", 10)]);
    let names = || store.list().unwrap().into_iter().map(|log| log.name).collect::<Vec<_>>();
    assert_eq!(store.prune_when_due().unwrap(), 1);
    assert_eq!(names(), ["running", "older", "newer"]);

    let mut limits = Limits::default();
    limits.total_bytes = Some(100_000);
    store.set_limits(limits).unwrap();
    assert_eq!((store.prune_when_due().unwrap(), store.prune().unwrap()), (0, 1));
    assert_eq!(names(), ["running", "newer"]);
}

#[test]
fn a_newer_format_is_an_error_and_not_tampering() {
    let (_folder, store) = store();
    let (_log, entry) = five_records(&store);
    fs::write(&entry.path, "{\"v\":2,\"kind\":\"head\"}\n").unwrap();
    assert!(store.verifier().unwrap().check(&entry).unwrap_err().to_string().contains("newer"));
    assert!(Reader::open(&entry.path).unwrap().record().unwrap_err().to_string().contains("newer"));
}
