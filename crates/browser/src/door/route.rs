//! Shares a browser's one pipe among its clients.
//!
//! Chromium gives each client a session on the browser itself, which the client takes for the
//! whole connection. Firefox has one session, so it takes one client at a time.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use bulkhead_plan::sync::lock;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::Files;
use crate::socket::{self, Half};

const MAX_CLIENTS: usize = 32;
const MAX_SESSIONS: usize = 1 << 16;
/// The id of the door's own command. Clients count up from 1.
const OWN_ID: i64 = i32::MAX as i64;
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a client waits for the one before it to have left.
const HANDOVER: Duration = Duration::from_secs(2);
/// Events that say that a download may be whole.
const DOWNLOADED: [&str; 3] =
    ["Browser.downloadProgress", "Page.downloadProgress", "browsingContext.downloadEnd"];

/// A message of either protocol. What is not looked into is passed on as it was written.
#[derive(Default, Serialize, Deserialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<i64>,
    #[serde(rename = "sessionId", skip_serializing_if = "Option::is_none")]
    session: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<String>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    params: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    error: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Fields {
    #[serde(rename = "sessionId")]
    session: Option<String>,
    state: Option<String>,
}

fn fields(of: Option<&RawValue>) -> Fields {
    of.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default()
}

pub struct Client {
    /// Its session on the browser itself. On Firefox that has no name.
    session: String,
    to: Mutex<Half>,
}

pub struct Router {
    pub files: Files,
    is_cdp: bool,
    to: Mutex<File>,
    owners: Mutex<HashMap<String, Arc<Client>>>,
    /// Whoever holds the receiver may send a command of the door's own.
    answers: (mpsc::SyncSender<Option<String>>, Mutex<mpsc::Receiver<Option<String>>>),
}

impl Router {
    pub fn new(is_cdp: bool, to: File, files: Files) -> Self {
        let (sender, receiver) = mpsc::sync_channel(1);
        let answers = (sender, Mutex::new(receiver));
        Self { files, is_cdp, to: Mutex::new(to), owners: Mutex::default(), answers }
    }

    /// The error is for the client.
    pub fn admit(&self, to: Half) -> Result<Arc<Client>, &'static str> {
        let count = || lock(&self.owners).iter().filter(|(name, it)| **name == it.session).count();
        let (most, full) = match self.is_cdp {
            true => (MAX_CLIENTS, "this browser has as many clients as it takes"),
            false => (1, "Firefox takes one client at a time, and has one"),
        };
        for _ in (0..20).take_while(|_| count() >= most) {
            std::thread::sleep(HANDOVER / 20);
        }
        let answers = lock(&self.answers.1);
        if count() >= most {
            return Err(full);
        }
        let session = match self.is_cdp {
            true => self.ask(&answers, "Target.attachToBrowserTarget", json!({})),
            false => Some(String::new()),
        };
        Ok(self.enrol(session.ok_or("the browser does not answer")?, to))
    }

    pub fn enrol(&self, session: String, to: Half) -> Arc<Client> {
        let client = Arc::new(Client { session: session.clone(), to: Mutex::new(to) });
        lock(&self.owners).insert(session, client.clone());
        client
    }

    /// Ends a client's sessions, and with them what it has set up in the browser.
    pub fn dismiss(&self, client: &Arc<Client>) {
        let answers = lock(&self.answers.1);
        lock(&self.owners).retain(|_, owner| !Arc::ptr_eq(owner, client));
        match self.is_cdp {
            true => {
                self.ask(&answers, "Target.detachFromTarget", json!({"sessionId": client.session}))
            }
            false => self.ask(&answers, "session.end", json!({})),
        };
    }

    pub fn close(&self) {
        lock(&self.owners).drain().for_each(|(_, client)| lock(&client.to).close());
    }

    /// Returns the session that the answer names.
    fn ask(
        &self,
        answers: &mpsc::Receiver<Option<String>>,
        method: &str,
        params: Value,
    ) -> Option<String> {
        _ = answers.try_recv();
        self.send(json!({"id": OWN_ID, "method": method, "params": params}).to_string());
        answers.recv_timeout(PATIENCE).ok()?
    }

    /// A browser that has gone is noticed where its messages are read.
    fn send(&self, message: String) {
        _ = socket::send(&mut *lock(&self.to), message);
    }

    /// Takes a client's command to the browser, or answers with why it does not.
    pub fn pass_in(&self, client: &Arc<Client>, text: &str) {
        let message: Message<'_> = serde_json::from_str(text).unwrap_or_default();
        let Err(why) = self.vet(client, &message).map(|command| self.send(command)) else { return };
        let mut answer = match self.is_cdp {
            true => json!({"id": message.id, "error": {"code": -32000, "message": why}}),
            false => {
                json!({"id": message.id, "type": "error", "error": "invalid argument", "message": why})
            }
        };
        if let Some(session) = message.session {
            answer["sessionId"] = session.into();
        }
        lock(&client.to).send(answer.to_string());
    }

    /// The command is written anew, so the browser cannot read it otherwise than the door has.
    fn vet(&self, client: &Arc<Client>, message: &Message<'_>) -> Result<String, String> {
        let (Some(id), Some(method)) = (message.id.filter(|id| *id != OWN_ID), &message.method)
        else {
            return Err("a command is a JSON object with an id and a method".into());
        };
        let session =
            message.session.as_ref().filter(|it| !it.is_empty()).unwrap_or(&client.session);
        if !lock(&self.owners).get(session).is_some_and(|owner| Arc::ptr_eq(owner, client)) {
            return Err("Session with given id not found.".into());
        }
        let changed = self.files.vet(method, message.params)?;
        let changed = changed.and_then(|params| to_raw_value(&params).ok());
        let command = Message {
            id: Some(id),
            session: self.is_cdp.then(|| session.clone()),
            method: Some(method.clone()),
            params: changed.as_deref().or(message.params),
            ..Message::default()
        };
        serde_json::to_string(&command).map_err(|error| error.to_string())
    }

    /// Takes a message of the browser's to the client that it is for.
    pub fn pass_out(&self, text: String) {
        let Ok(mut message) = serde_json::from_str::<Message<'_>>(&text) else { return };
        if message.id == Some(OWN_ID) {
            _ = self.answers.0.try_send(fields(message.result).session);
            return;
        }
        let session = message.session.take().unwrap_or_default();
        let Some(client) = lock(&self.owners).get(&session).cloned() else { return };
        let is_over = || fields(message.params).state.as_deref() != Some("inProgress");
        match message.method.as_deref().unwrap_or_default() {
            "Target.attachedToTarget" => {
                let mut owners = lock(&self.owners);
                let new = fields(message.params).session.filter(|_| owners.len() < MAX_SESSIONS);
                owners.extend(new.map(|new| (new, client.clone())));
            }
            "Target.detachedFromTarget" => {
                fields(message.params)
                    .session
                    .iter()
                    .for_each(|it| _ = lock(&self.owners).remove(it));
            }
            // The client looks for the file as soon as it hears of it.
            event if DOWNLOADED.contains(&event) && is_over() => _ = self.files.deliver(),
            _ => {}
        }
        let is_own = self.is_cdp && session == client.session;
        let bare = is_own.then(|| serde_json::to_string(&message).unwrap_or_default());
        lock(&client.to).send(bare.unwrap_or(text));
    }
}
