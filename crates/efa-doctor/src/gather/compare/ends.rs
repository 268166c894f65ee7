// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The coordinator's hold on the two ends: giving them a provider, and orders.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use serde::de::DeserializeOwned;

use super::facts::Rival;
use super::protocol::{AGENT, Addresses, Errand, Order};
use super::trouble::{Kind, Result, Trouble};
use crate::gather::child;
use crate::gather::library_file::Implementation;
use crate::gather::peer::connection::Connection;
use crate::gather::peer::facts::{Both, Side};
use crate::words::name;

/// The most that an order is planned to take.
pub const LONGEST_ORDER: Duration = Duration::from_secs(1);
/// What an agent may need beyond its worker's time, to end one worker and to explain another's silence.
const AGENT_S_OWN_TIME: Duration = Duration::from_secs(10);

/// The two agents.
pub struct Ends {
    connections: Both<Connection>,
    devices: Both<Option<String>>,
    control: bool,
    timeout: Duration,
    /// No order is given after this.
    deadline: Instant,
}

impl Ends {
    /// Starts the agents. Without a `command`, the remote one is on this host too.
    pub fn start(
        command: &[OsString],
        devices: Both<Option<String>>,
        control: bool,
        timeout: Duration,
        deadline: Instant,
    ) -> anyhow::Result<Self> {
        let limit = child::time_to_answer(timeout);
        let here = || Connection::local_as(&[child::own_program()?.into()], AGENT, limit);
        let remote = if command.is_empty() { here()? } else { Connection::remote_as(command, AGENT, limit)? };
        Ok(Self { connections: Both { local: here()?, remote }, devices, control, timeout, deadline })
    }

    /// Gives both ends new workers on the rival's provider, with this many links between them.
    pub fn open(&mut self, rival: Rival, links: usize) -> Result<()> {
        let is_ours = rival == Rival::Ours && !self.control;
        let provider = if is_ours { Implementation::LibefaRs } else { Implementation::RdmaCore };
        let (devices, timeout) = (self.devices.clone(), self.timeout);
        let addresses: Both<Addresses> = self.errands(Some(provider), |side| Order::Open {
            device: devices[side].clone(),
            provider,
            links,
            timeout,
        })?;
        let connect =
            |side: Side| Order::Connect { addresses: addresses[side.other()].clone(), leads: side == Side::Local };
        self.errands::<()>(None, connect).map(drop)
    }

    /// Has both workers carry out an order at the same time.
    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<Both<T>> {
        self.errands(None, |_| order.clone())
    }

    /// Has one worker carry out an order alone.
    pub fn ask_one<T: DeserializeOwned>(&mut self, side: Side, order: Order) -> Result<T> {
        self.send(side, None, order)?;
        self.receive(side)
    }

    /// Has both workers destroy all that they made, which is part of the test.
    pub fn close(&mut self) -> Result<()> {
        self.ask::<()>(&Order::Close).map(drop)
    }

    fn errands<T: DeserializeOwned>(
        &mut self,
        start: Option<Implementation>,
        order: impl Fn(Side) -> Order,
    ) -> Result<Both<T>> {
        Both::try_from_fn(|side| self.send(side, start, order(side)))?;
        let placed = |side, trouble: Trouble| Trouble {
            summary: format!("at the {} end, {}", name(side), trouble.summary),
            ..trouble
        };
        match Both::from_fn(|side| self.receive(side).map_err(|trouble| placed(side, trouble))) {
            Both { local: Ok(local), remote: Ok(remote) } => Ok(Both { local, remote }),
            Both { local: Err(local), remote: Err(remote) } if remote.kind > local.kind => Err(remote),
            Both { local: Err(trouble), .. } | Both { remote: Err(trouble), .. } => Err(trouble),
        }
    }

    /// A busy host may take many times longer than was planned, which must not pass for a hang.
    fn limit(&self) -> Duration {
        child::time_to_answer(self.timeout) + 10 * LONGEST_ORDER
    }

    fn send(&mut self, side: Side, start: Option<Implementation>, order: Order) -> Result<()> {
        if Instant::now() > self.deadline {
            return Err(Trouble::new(Kind::Halt, "the time ran out"));
        }
        let errand = Errand { start, order, limit: self.limit() };
        self.connections[side].send(&errand);
        Ok(())
    }

    fn receive<T: DeserializeOwned>(&mut self, side: Side) -> Result<T> {
        let (limit, connection) = (self.limit() + AGENT_S_OWN_TIME, &mut self.connections[side]);
        connection.receive(limit).unwrap_or_else(|reason| {
            Err(Trouble::new(Kind::Halt, format!("efa-doctor {reason}")).with_log(connection.explain(&reason)))
        })
    }
}

/// Keeps apart the trouble that ends the run, which is the outer error, from that of one provider.
pub fn unless_halted<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(trouble) if trouble.kind == Kind::Halt => Err(trouble),
        result => Ok(result),
    }
}

/// The error of a run that has nothing to report.
pub fn refusal(trouble: Trouble) -> anyhow::Error {
    let advice = if trouble.kind == Kind::Halt { "" } else { "\n`libefa-run --stock efa-doctor` may say why" };
    let lines = [vec![trouble.summary], trouble.log].concat().join("\n");
    anyhow!("the stock provider cannot be tested, so there is nothing to compare with: {lines}{advice}")
}
