//! The ways in which the outside steers connections, on real sockets and without a sandbox.

use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bulkhead_plan::event::{Event, Kind};
use bulkhead_plan::host::Host;
use bulkhead_plan::network::{Pin, Unlisted};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::LocalRuntime;

use crate::shared::Shared;
use crate::stream::Stream;
use crate::testing::network;
use crate::{Answer, Ask, Change, Control, Sink, egress};

/// A log that can fill up, and a person with answers prepared.
#[derive(Default)]
struct Outside {
    events: Mutex<Vec<Event>>,
    full: AtomicBool,
    answers: Mutex<Vec<Answer>>,
}

impl Sink for Outside {
    fn record(&self, event: Event) -> io::Result<()> {
        self.events.lock().unwrap().push(event);
        if self.full.load(SeqCst) { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

impl Ask for Outside {
    fn ask(&self, _: &Host, _: u16) -> Answer {
        self.answers.lock().unwrap().remove(0)
    }
}

/// A gateway for which `a.test` and `b.test` lead to an echo server on ports 7 and 80.
async fn gateway(rules: &str, unlisted: Unlisted) -> (Rc<Shared>, Arc<Outside>) {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let mut network = network(rules);
    network.unlisted = unlisted;
    for (name, port) in [("a.test", 7), ("b.test", 7), ("a.test", 80)] {
        network.resolve.push(Pin::new(name.parse().unwrap(), port, server.local_addr().unwrap()));
    }
    tokio::spawn(async move {
        while let Ok((stream, _)) = server.accept().await {
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });
    let outside = Arc::new(Outside::default());
    let control = Control::new(network, outside.clone());
    (Rc::new(Shared::new(control, Default::default(), Some(outside.clone()))), outside)
}

async fn connect(shared: &Rc<Shared>, name: &str, port: u16) -> TcpStream {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let inside = listener.accept().await.unwrap().0.into_std().unwrap();
    let address = shared.names.borrow_mut().assign(&name.parse().unwrap(), &shared.rules().network);
    egress::accept(shared, Stream::new(inside.into()).unwrap(), (address.unwrap(), port).into());
    client
}

async fn echoes(client: &mut TcpStream) -> bool {
    let request = b"GET /x?token=abc&bare HTTP/1.1\r\nHost: a.test\r\n\r\n";
    client.write_all(request).await.is_ok() && client.read_exact(&mut request.clone()).await.is_ok()
}

async fn reaches(shared: &Rc<Shared>, name: &str) -> bool {
    echoes(&mut connect(shared, name, 7).await).await
}

#[test]
fn nothing_goes_out_that_cannot_be_recorded() {
    LocalRuntime::new().unwrap().block_on(async {
        let (shared, outside) = gateway("a.test:*", Unlisted::Refuse).await;
        let mut web = connect(&shared, "a.test", 80).await;
        assert!(echoes(&mut web).await && reaches(&shared, "a.test").await);
        let events = outside.events.lock().unwrap().clone();
        let request = events.iter().find(|event| event.kind == Kind::Request).unwrap();
        assert_eq!(request.path.as_deref(), Some("/x?token=&"));

        outside.full.store(true, SeqCst);
        assert!(!echoes(&mut web).await && !reaches(&shared, "a.test").await);
        assert!(shared.control.apply(&Change::Allow("b.test".parse().unwrap())).is_err());
        assert!(shared.control.apply(&Change::Deny("a.test".parse().unwrap())).is_ok());
    });
}

#[test]
fn nor_does_an_inspected_request_or_its_body() {
    LocalRuntime::new().unwrap().block_on(async {
        for (fails_at, arrives) in [(None, 2), (Some(Kind::Body), 1), (Some(Kind::Request), 0)] {
            let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
            let mut network = network("a.test");
            network.record_bodies = true;
            let pin = Pin::new("a.test".parse().unwrap(), 80, server.local_addr().unwrap());
            network.resolve.push(pin);
            let control = Control::new(network, Arc::new(FailsAt(fails_at)));
            let shared = Rc::new(Shared::new(control, Default::default(), None));
            let mut client = connect(&shared, "a.test", 80).await;
            let request = "PUT /word HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\n\r\nword";
            client.write_all(request.as_bytes()).await.unwrap();

            let (mut upstream, mut seen) = (server.accept().await.unwrap().0, Vec::new());
            while !seen.ends_with(b"\nword")
                && matches!(upstream.read_buf(&mut seen).await, Ok(1..))
            {}
            let count = String::from_utf8(seen).unwrap().matches("word").count();
            assert!(count <= arrives && (count == 2) == fails_at.is_none(), "{fails_at:?}");
        }
    });
}

struct FailsAt(Option<Kind>);

impl Sink for FailsAt {
    fn record(&self, event: Event) -> io::Result<()> {
        if Some(event.kind) == self.0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

#[test]
fn a_change_applies_to_new_and_open_connections() {
    LocalRuntime::new().unwrap().block_on(async {
        let (shared, _) = gateway("a.test:7", Unlisted::Refuse).await;
        let control = shared.control.clone();
        assert!(!reaches(&shared, "b.test").await);
        control.apply(&Change::Allow("b.test:7".parse().unwrap())).unwrap();
        let mut a = connect(&shared, "a.test", 7).await;
        let mut b = connect(&shared, "b.test", 7).await;
        assert!(echoes(&mut a).await && echoes(&mut b).await);

        control.apply(&Change::RemoveAllow("a.test:7".parse().unwrap())).unwrap();
        assert!(!echoes(&mut a).await && echoes(&mut b).await);
        control.apply(&Change::Deny("127.0.0.0/8".parse().unwrap())).unwrap();
        assert!(!echoes(&mut b).await);
        assert!(control.apply(&Change::RemoveDeny("c.test".parse().unwrap())).is_err());
        assert!(control.apply(&Change::Allow("192.0.2.1".parse().unwrap())).is_err());
    });
}

#[test]
fn each_answer_lasts_as_long_as_it_says() {
    LocalRuntime::new().unwrap().block_on(async {
        let (shared, outside) = gateway("", Unlisted::Ask).await;
        *outside.answers.lock().unwrap() =
            vec![Answer::Once, Answer::NotNow, Answer::Always, Answer::Never, Answer::Once];
        let mut outcomes = Vec::new();
        for name in ["a.test", "a.test", "a.test", "a.test", "b.test", "b.test"] {
            outcomes.push(reaches(&shared, name).await);
        }
        assert_eq!(outcomes, [true, false, true, true, false, false]);
        assert_eq!(*outside.answers.lock().unwrap(), [Answer::Once]);
    });
}
