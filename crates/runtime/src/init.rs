//! The conversation with a sandbox's init, and what it has said about the sandbox as a whole.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bulkhead_audit::Entry;
use bulkhead_jail::{Control, Jail, Job, Notice, Totals};
use bulkhead_plan::Plan;
use bulkhead_plan::endpoint::Endpoint;

use crate::attach::{Link, readable};
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::nest::Nest;
use crate::network::Network;
use crate::rules::Desk;
use crate::ssh_agent::AgentRelay;

/// Dying processes get this long under the CPU quota before it is lifted.
const HURRY_AFTER: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Init {
    /// It goes first, since its siblings are in the jail's cgroups.
    nest: Option<Nest>,
    pub jail: Jail,
    pub network: Network,
    pub audit: Arc<Audit>,
    desk: Option<Desk>,
    agent: Option<AgentRelay>,
    /// The gateway's sockets, until there is traffic. A run without any starts no thread.
    dormant: Option<(Vec<Endpoint>, Vec<OwnedFd>)>,
    /// Whether the gateway has work that does not come through those sockets.
    eager: bool,
    ready: bool,
    pub traced: bool,
    /// Whether init is taking the sandbox down, or has gone.
    pub ending: bool,
    totals: Option<Totals>,
}

impl Init {
    pub fn new(
        plan: &Plan,
        jail: Jail,
        network: Network,
        audit: Arc<Audit>,
        agent: Option<AgentRelay>,
        nest: Option<Nest>,
    ) -> Result<Self> {
        let desk = audit.path().and_then(Entry::at).map(|log| Desk::open(&log)).transpose()?;
        let eager = !plan.network.publish.is_empty();
        let (dormant, ready, traced, ending, totals) = Default::default();
        nest.iter().try_for_each(|nest| nest.serve(plan, &jail, &audit, &network.leases))?;
        Ok(Self {
            nest,
            jail,
            network,
            audit,
            desk,
            agent,
            dormant,
            eager,
            ready,
            traced,
            ending,
            totals,
        })
    }

    /// Whether it has asked for another sandbox, whose writes to its workspace init cannot count.
    pub fn has_nested(&self) -> bool {
        self.nest.as_ref().is_some_and(Nest::was_used)
    }

    /// The CPU time of the sandboxes that it has asked for.
    pub fn nested_cpu(&self) -> Duration {
        self.nest.as_ref().map_or(Duration::ZERO, Nest::cpu)
    }

    /// Whether any sub-agent runs beneath the sandbox.
    pub fn has_agents(&self) -> bool {
        self.nest.as_ref().is_some_and(Nest::has_agents)
    }

    /// Starts the gateway, unless it runs already.
    pub fn wake(&mut self) -> Result<()> {
        let sink = self.audit.clone();
        self.dormant.take().map_or(Ok(()), |(roles, fds)| self.network.serve(roles, fds, sink))
    }

    /// The handle on the gateway's rules.
    pub fn rules(&mut self) -> Result<bulkhead_gateway::Control> {
        while !self.ready {
            self.hear()?;
        }
        self.wake()?;
        self.network.control().ok_or_else(|| Error::Refused("the gateway has not started".into()))
    }

    /// The sandbox's root folder. No job may be running.
    pub fn open_root(&mut self) -> Result<OwnedFd> {
        self.jail.open_root()?;
        loop {
            if let (Notice::Root, mut fds) = self.hear()? {
                return fds.pop().ok_or(bulkhead_jail::Error::InitLost.into());
            }
        }
    }

    fn dormant(&self) -> &[OwnedFd] {
        self.dormant.as_ref().map_or(&[], |(_, fds)| fds)
    }

    pub fn hear(&mut self) -> Result<(Notice, Vec<OwnedFd>)> {
        let (notice, mut fds) = self.jail.receive().inspect_err(|_| self.ending = true)?;
        match &notice {
            Notice::Ready(roles) => {
                self.ready = true;
                self.agent.iter_mut().for_each(AgentRelay::unlink);
                self.nest.iter_mut().for_each(Nest::unlink);
                self.dormant = Some((roles.clone(), std::mem::take(&mut fds)));
                if self.eager {
                    self.wake()?;
                }
            }
            Notice::TracingRefused => self.traced = true,
            Notice::Down(totals) => (self.ending, self.totals) = (true, Some(*totals)),
            _ => {}
        }
        Ok((notice, fds))
    }

    /// Waits until no command is left. There are no totals if init itself was killed.
    pub fn take_down(&mut self) -> Result<Option<Totals>> {
        if !self.ending {
            self.jail.shut_down()?;
        }
        while self.totals.is_none() {
            if !readable(&[&self.jail], HURRY_AFTER)? {
                self.jail.hurry();
            }
            match self.hear() {
                Err(Error::Jail(bulkhead_jail::Error::InitLost)) => {
                    self.jail.kill();
                    break;
                }
                heard => drop(heard?),
            }
        }
        self.nest = None;
        // The last traffic still counts.
        if readable(self.dormant(), Duration::ZERO)? {
            self.wake()?;
        }
        Ok(self.totals)
    }
}

impl Link for Init {
    fn open_terminal(&mut self) -> Result<[OwnedFd; 2]> {
        if let Some(ends) = self.jail.host_terminal() {
            return Ok(ends?);
        }
        self.jail.open_terminal()?;
        loop {
            if let (Notice::Terminal, fds) = self.hear()? {
                return fds.try_into().map_err(|_| bulkhead_jail::Error::InitLost.into());
            }
        }
    }

    fn start(&mut self, job: Job, fds: &[OwnedFd]) -> Result<()> {
        Ok(self.jail.start(job, fds)?)
    }

    fn control(&mut self, job: u32, control: Control) -> Result<()> {
        Ok(self.jail.control(job, control)?)
    }

    fn receive(&mut self) -> Result<Notice> {
        self.hear().map(|(notice, _)| notice)
    }

    fn callers(&self) -> Vec<BorrowedFd<'_>> {
        let desk = self.desk.iter().filter(|_| self.ready).map(AsFd::as_fd);
        self.dormant().iter().map(AsFd::as_fd).chain(desk).collect()
    }

    fn attend(&mut self) -> Result<()> {
        let control = self.rules()?;
        self.desk.iter().for_each(|desk| desk.serve(&control));
        Ok(())
    }

    fn tick(&mut self) -> Option<Duration> {
        self.jail.tick()
    }
}

impl AsFd for Init {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.jail.as_fd()
    }
}
