// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The orders of `ctl` and `run --join`. Each is checked whole before it changes anything.

use std::time::{Duration, Instant};

use efa_sim_kernel::command_names;
use efa_sim_model::fabric::Link;
use efa_sim_model::fault::{Fault, TIME_SYNTAX, parse_time};
use efa_sim_model::{Health, Hurry};

use super::connection::Connection;
use super::poller::Source;
use super::requests::peer_of;
use super::state::{Job, Killing, Server};
use crate::control::{Action, Notice, Order};
use crate::namespaces::Namespaces;
use crate::provider::Forced;
use crate::reports;

/// How long killed processes get to end before the server goes on without them.
pub const DYING_TIME: Duration = Duration::from_secs(10);

impl Server {
    /// Takes one connection from the control socket.
    pub(super) fn accept_client(&mut self) {
        let Some(socket) = self.reserve.accept(&self.folder.control) else { return };
        self.last_client += 1;
        if self.poller.add(&socket, Source::Client(self.last_client)).is_ok() {
            self.clients.insert(self.last_client, Connection::new(socket));
        }
    }

    /// Carries out the orders that have arrived from a client, or ends its job if it has gone.
    pub(super) fn hear_client(&mut self, client: u64) {
        if !self.clients.get_mut(&client).is_some_and(Connection::fill) {
            self.clients.remove(&client);
            self.end_job(client, false);
        }
        while let Some(order) = self.clients.get_mut(&client).and_then(Connection::next_order) {
            // What was posted before the order must not feel it.
            let changes_something = matches!(&order, Ok(Order::Act(action)) if !matches!(action, Action::Stats));
            self.kernel.poll_hurrying(if changes_something { Hurry::Everybody } else { Hurry::Nobody });
            let answer = order.and_then(|order| self.obey(client, order));
            self.kernel.poll();
            self.handle_events();
            if let Some(notice) = answer.unwrap_or_else(|reason| Some(Notice::Refused(reason))) {
                self.tell(client, &notice);
            }
        }
    }

    /// Returns the answer, unless that must wait.
    fn obey(&mut self, client: u64, order: Order) -> Result<Option<Notice>, String> {
        match order {
            Order::Act(action) => Ok(self.act(client, action)?.map(Notice::Done)),
            Order::Leave { failed } => Ok(Some(Notice::Done(self.end_job(client, failed)))),
            Order::Join { .. } if self.stopping => Err("the cluster is stopping".into()),
            Order::Join { host, provider, is_login, caller } => {
                let origin = caller.and_then(|caller| self.origin_of(caller));
                self.join(client, &host, provider, is_login)?.origin = origin;
                Ok(None)
            }
        }
    }

    /// Starts a client's job, and answers the client.
    fn join(&mut self, client: u64, place: &str, provider: Option<Forced>, is_login: bool) -> Result<&mut Job, String> {
        let (cluster, by_address) = (self.kernel.cluster(), self.namespaces.as_ref().and_then(|all| all.at(place)));
        let host = by_address.map_or_else(|| cluster.fabric().find_host(place), Ok)?;
        let name = cluster.fabric().host_name(host).to_owned();
        if peer_of(&self.clients[&client].socket).is_none() {
            return Err("the cluster cannot see this process: the two must share a PID namespace".into());
        }
        if self.killings.iter().any(|killing| killing.host == host) {
            return Err("the host is being killed".into());
        }
        if is_login && cluster.fabric().nics_of(host).iter().all(|nic| cluster.health(nic) == Health::Off) {
            return Err(format!("host {name} is down; `efa-sim run --join` boots it"));
        }
        self.reserve.check_room(&self.folder.control)?;
        self.write_files(host).map_err(|error| format!("{error:#}"))?;
        if let Some(all) = &mut self.namespaces {
            all.boot(host, &name).map_err(|error| format!("{error:#}"))?;
        }
        let descriptors = self.namespaces.as_ref().and_then(|all| all.of(host)).map(Namespaces::descriptors);
        let connection = self.clients.get_mut(&client).ok_or("the client has gone")?;
        let sent =
            connection.send_first(&Notice::Joined { number: client, host: name }, &descriptors.unwrap_or_default());
        sent.map_err(|errno| format!("cannot lend the host's namespaces: {errno}"))?;
        let job = self.start_job(client, host, provider, false);
        job.is_login = is_login;
        Ok(job)
    }

    /// Returns what `ctl` is to print, unless the action has yet to take effect.
    fn act(&mut self, client: u64, action: Action) -> Result<Option<String>, String> {
        match action {
            Action::Partition { one, other, one_way } => {
                self.change_links(&one, &other, one_way, |link| link.cut = true)?
            }
            Action::Delay { one, other, time } => {
                let time = parse_time(&time).ok_or_else(|| format!("the delay must be {TIME_SYNTAX}, not `{time}`"))?;
                self.change_links(&one, &other, false, |link| link.delay = time)?;
            }
            Action::Heal { one: Some(one), other: Some(other) } => {
                self.change_links(&one, &other, false, |link| *link = Link::default())?;
            }
            Action::Heal { .. } => self.kernel.cluster_mut().fabric_mut().heal(),
            Action::Fault { spec, on } => self.inject(&spec, on.as_deref())?,
            Action::ClearFaults => self.kernel.cluster_mut().clear_faults(),
            Action::KillHost { host: name } => {
                let host = self.kernel.cluster().fabric().find_host(&name)?;
                self.namespaces.iter().for_each(|all| all.unplug(host));
                self.kill(Some(host), &format!("host {name} was killed"));
                self.namespaces.iter_mut().for_each(|all| all.halt(host));
                self.kernel.switch_off(host);
                self.killings.push(Killing { client, host, deadline: Instant::now() + DYING_TIME });
                return Ok(None);
            }
            Action::Stats => return reports::json(&self.kernel.stats()).map(Some).map_err(|error| error.to_string()),
            Action::Stop => self.stopping = true,
        }
        Ok(Some(String::new()))
    }

    fn change_links(
        &mut self,
        one: &str,
        other: &str,
        one_way: bool,
        change: impl Fn(&mut Link),
    ) -> Result<(), String> {
        let fabric = self.kernel.cluster_mut().fabric_mut();
        let (these, those) = (fabric.find(one)?, fabric.find(other)?);
        if these == those && these.iter().len() == 1 {
            return Err(format!("`{one}` and `{other}` are the same NIC, so no link lies between them"));
        }
        fabric.change_links(&these, &those, &change);
        if !one_way {
            fabric.change_links(&those, &these, change);
        }
        Ok(())
    }

    fn inject(&mut self, spec: &str, place: Option<&str>) -> Result<(), String> {
        if self.jobs.values().any(|job| job.in_process) {
            return Err("each process of this --passive run has a kernel of its own; add --stats to share one".into());
        }
        let cluster = self.kernel.cluster_mut();
        let scope = place.map(|place| cluster.fabric().find(place)).transpose()?;
        let devices = scope.as_ref().map_or(cluster.config().devices, |nics| nics.iter().len());
        let checked = spec
            .parse()
            .and_then(|fault: Fault| fault.check(devices, &command_names(), cluster.config().passive).map(|()| fault));
        cluster.inject(checked.map_err(|reason| format!("bad fault `{spec}`: {reason}"))?, scope)
    }

    /// Answers each `kill-host` whose host is now empty.
    pub(super) fn finish_killings(&mut self) {
        for killing in std::mem::take(&mut self.killings) {
            if !self.is_inhabited(Some(killing.host)) {
                self.tell(killing.client, &Notice::Done(String::new()));
            } else if Instant::now() < killing.deadline {
                self.killings.push(killing);
            } else {
                let reason = "the host's NICs are off, but one of its processes has not ended";
                self.tell(killing.client, &Notice::Refused(reason.into()));
            }
        }
    }
}
