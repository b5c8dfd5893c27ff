//! A sandbox's secrets: which handle stands for which value, and toward which hosts.

pub mod scrub;
pub mod sigv4;
pub mod swap;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use bulkhead_plan::Network;
use bulkhead_plan::event::{Decision, Kind, Reason};
use bulkhead_plan::host::Host;
use bulkhead_vault::{Jar, Lease, Value};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::scrub::{Echo, Needles};
use crate::connection::{Connection, refused};
use crate::{Caller, Error, limits, logins};

/// Encoded credentials that are remembered, so that their echoes are restored exactly.
const LEARNED: usize = 16;

#[derive(Default)]
pub struct Secrets {
    pub leases: Vec<Arc<Lease>>,
    jars: Vec<Arc<Jar>>,
    handles: OnceCell<Option<AhoCorasick>>,
}

impl Secrets {
    pub fn open(network: &Network, caller: &Caller<'_>) -> Result<Self, Error> {
        let mut leases = Vec::new();
        for secret in &network.secrets {
            if let Some(lease) = caller.leases.iter().find(|lease| lease.secret() == secret) {
                leases.push(lease.clone());
                continue;
            }
            forbid_dumps()?;
            match Lease::open(secret, caller.vault.as_ref(), caller.variable) {
                Ok(lease) => leases.push(Arc::new(lease)),
                Err(bulkhead_vault::Error::Source { .. }) if secret.optional => {}
                Err(error) => return Err(error.into()),
            }
        }
        let jars = logins::open(network, caller.vault.as_ref())?;
        Ok(Self { leases, jars, handles: OnceCell::new() })
    }

    /// The secrets whose handles are in `bytes`, once for each occurrence.
    pub fn handles_in<'a>(&'a self, bytes: &[u8]) -> impl Iterator<Item = &'a Arc<Lease>> {
        let handles = || AhoCorasick::new(self.leases.iter().map(|lease| lease.handle())).ok();
        let finder = self.handles.get_or_init(|| handles().filter(|_| !self.leases.is_empty()));
        let found = finder.iter().flat_map(move |finder| finder.find_iter(bytes));
        found.map(|found| &self.leases[found.pattern().as_usize()])
    }
}

/// For a process that is about to hold a value.
pub fn forbid_dumps() -> Result<(), Error> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(|errno| Error::Start(errno.into()))
}

/// One [`Bound`] for each set of secrets that some destination has.
#[derive(Default)]
pub struct Bindings(RefCell<BTreeMap<Carried, Rc<Bound>>>);

/// The names of a destination's secrets, its login's number, and whether it gets the proxy's
/// password.
type Carried = (Vec<String>, Option<usize>, bool);

impl Bindings {
    /// `proxy` is the password that the connection's requests will carry.
    pub fn of(&self, all: &Secrets, host: &Host, port: u16, proxy: Option<&Value>) -> Rc<Bound> {
        let is_bound = |it: &&Arc<Lease>| it.secret().hosts.iter().any(|it| it.allows(host, port));
        let leases: Vec<_> = all.leases.iter().filter(is_bound).cloned().collect();
        let names = leases.iter().map(|lease| lease.secret().name.clone()).collect();
        let mut known = self.0.borrow_mut();
        let login = all.jars.iter().position(|jar| jar.login().covers(host, port));
        let jar = login.map(|number| all.jars[number].clone());
        let new = || Rc::new(Bound { leases, jar, proxy: proxy.cloned(), ..Bound::default() });
        known.entry((names, login, proxy.is_some())).or_insert_with(new).clone()
    }
}

/// The secrets of one destination. Only their values are sought in its responses: otherwise any
/// host could test guesses at another's.
#[derive(Default)]
pub struct Bound {
    pub leases: Vec<Arc<Lease>>,
    pub jar: Option<Arc<Jar>>,
    proxy: Option<Value>,
    learned: RefCell<VecDeque<Echo>>,
    needles: RefCell<Option<Rc<Needles>>>,
    rotations: Cell<u64>,
}

impl Bound {
    /// Whether the destination is ever sent a value that it could echo.
    pub fn may_echo(&self) -> bool {
        !self.leases.is_empty() || self.jar.is_some() || self.proxy.is_some()
    }

    pub fn has(&self, lease: &Arc<Lease>) -> bool {
        self.leases.iter().any(|own| Arc::ptr_eq(own, lease))
    }

    /// What to look for in what the destination sends.
    pub fn needles(&self) -> io::Result<Rc<Needles>> {
        let rotations = self.leases.iter().map(|lease| lease.rotations());
        let rotations = rotations.chain(self.jar.iter().map(|jar| jar.rotations())).sum();
        let is_current = self.rotations.replace(rotations) == rotations;
        if let Some(needles) = self.needles.borrow().as_ref().filter(|_| is_current) {
            return Ok(needles.clone());
        }
        let mut echoes = Vec::from(self.learned.borrow().clone());
        for lease in &self.leases {
            for value in lease.values() {
                echoes.extend(Echo::all_of(value.expose(), lease.handle()));
            }
        }
        echoes.extend(self.jar.iter().flat_map(|jar| logins::echoes(jar)));
        // The padding is left off, since a page that quotes it may escape that.
        let password = self.proxy.iter().map(|it| it.expose().trim_end_matches('='));
        echoes.extend(password.map(|text| Echo::new(text, "*".repeat(text.len()))));
        self.needles.replace(None);
        let needles = Rc::new(Needles::new(echoes)?);
        Ok(self.needles.borrow_mut().insert(needles).clone())
    }

    /// Remembers that the destination is sent `echo`'s text in place of its stand-in.
    pub fn learn(&self, echo: Echo) {
        let mut learned = self.learned.borrow_mut();
        if !learned.contains(&echo) {
            learned.truncate(LEARNED - 1);
            learned.push_front(echo);
            self.needles.replace(None);
        }
    }
}

/// Takes one request from a secret's budget, and gives its value.
pub async fn spend(lease: &Arc<Lease>) -> Result<Value, Reason> {
    if lease.is_stale() {
        let stale = lease.clone();
        spawn_blocking(move || stale.refresh()).await.map_err(|_| Reason::Revoked)?;
    }
    lease.spend()
}

/// Records what became of a handle. Returns whether that is on record.
pub fn record(connection: &Connection, lease: &Lease, place: &str, reason: Reason) -> bool {
    let mut event = connection.event(Kind::Secret);
    event.secret = Some(lease.secret().name.clone());
    event.place = Some(place.into());
    let decide = if reason == Reason::Bound { Decision::allow } else { Decision::refuse };
    event.decision = Some(decide(reason, None));
    connection.shared.record(event).is_ok()
}

/// The secrets and the login that opened a lasting session, which must not outlive them.
#[derive(Default)]
pub struct InUse {
    leases: RefCell<Vec<Arc<Lease>>>,
    pub jar: OnceCell<Arc<Jar>>,
}

impl InUse {
    pub fn add(&self, lease: &Arc<Lease>) {
        let mut leases = self.leases.borrow_mut();
        if !leases.iter().any(|known| Arc::ptr_eq(known, lease)) {
            leases.push(lease.clone());
        }
    }

    /// Runs `session` until it ends, or one of the secrets is revoked or expires.
    pub async fn guard(
        &self,
        connection: &Connection,
        session: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let ended = async {
            loop {
                sleep(limits::RECHECK).await;
                if let Some(jar) = self.jar.get()
                    && let Err(reason) = jar.cookies()
                {
                    let mut event = connection.event(Kind::Connect);
                    event.secret = Some(format!("the login {}", jar.login().name));
                    connection.decide_on(event, Decision::refuse(reason, None));
                    return Err(refused());
                }
                for lease in self.leases.borrow().iter() {
                    if let Err(reason) = lease.check() {
                        record(connection, lease, "an open session", reason);
                        return Err(refused());
                    }
                }
            }
        };
        tokio::select! {
            biased;
            outcome = ended => outcome,
            outcome = session => outcome,
        }
    }
}
