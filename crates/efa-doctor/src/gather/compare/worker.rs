// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor compare-worker`: one end of the work, on one provider.

use std::mem::ManuallyDrop;
use std::time::Duration;
use std::{env, fs, slice};

use anyhow::bail;
use efa_rs::study::SharedQueues;
use efa_rs::{Access, Address, Device, Domain, Endpoint, Options, Region, Verbs, Way};
use rustix::system::uname;

use super::facts::{Machine, Provider};
use super::link::{self, Link};
use super::protocol::{Addresses, Order};
use super::trouble::{Kind, Result, Trouble};
use super::{exercise, experiments, profile, timing};
use crate::gather::device::{self, Capability};
use crate::gather::libraries::{self, Style};
use crate::gather::library_file::Implementation;
use crate::gather::peer::agent::{Requests, greet, reply};
use crate::gather::sysfs::{self, Sysfs};
use crate::words::name;

/// Carries out orders until standard input ends, which ends the process.
pub fn serve() -> anyhow::Result<()> {
    greet()?;
    let requests = Requests::listen();
    let Order::Open { device, provider, links, timeout } = requests.next()? else { bail!("the device is not open") };
    // Only `Order::Close` destroys anything, because after a failure that might hang too.
    let mut worker = match Worker::open(device, provider, links, timeout) {
        Ok(worker) => ManuallyDrop::new(worker),
        Err(trouble) => return reply(Err::<(), _>(trouble)),
    };
    reply(Result::<Addresses>::Ok(worker.links.iter().map(|link| link.address().to_bytes()).collect()))?;
    loop {
        match requests.next()? {
            Order::Open { .. } => bail!("the device is open already"),
            Order::Connect { addresses, leads } => {
                let mut pairs = worker.links.iter_mut().zip(addresses);
                reply(pairs.try_for_each(|(link, address)| link.connect(Address::from_bytes(address), leads)))
            }
            Order::Describe => reply(worker.describe()),
            Order::Exercise { case, plan, first_turn, turns } => {
                reply(exercise::run(&mut worker.links, case, plan, first_turn..first_turn + turns))
            }
            Order::Time { laps } => {
                let link = &mut worker.links[0];
                reply(timing::run(link, laps).inspect_err(|_| link.give_up()))
            }
            Order::Profile => reply(profile::read(&worker.domain, worker.libibverbs.as_deref())),
            Order::Experiment(index) => reply(experiments::run(index, &worker.domain, timeout)),
            Order::Close => return reply(ManuallyDrop::into_inner(worker).close()),
        }?;
    }
}

struct Worker {
    links: Vec<Link>,
    domain: Domain,
    provider: libraries::Provider,
    libibverbs: Option<String>,
}

impl Worker {
    fn open(only: Option<String>, wanted: Implementation, links: usize, timeout: Duration) -> Result<Self> {
        let adapters = sysfs::choose(Sysfs::locate().adapters(), only.as_slice());
        let adapters = adapters.map_err(|error| Trouble::new(Kind::Halt, error.to_string()))?;
        let adapter = adapters.into_iter().find(|adapter| adapter.try_node().is_usable());
        let device = adapter.ok_or(Trouble::new(Kind::Fault, "no EFA device can be opened"))?.name;

        // This finds the file whose code libibverbs calls for the device, whatever else is mapped.
        let survey = libraries::survey(Style::Linked, slice::from_ref(&device))?;
        let provider = survey.providers.into_iter().find(|provider| provider.serves == Some(true));
        let provider = provider.ok_or_else(|| Trouble {
            log: survey.link_error.into_iter().collect(),
            ..Trouble::new(Kind::Fault, "no provider serves the device")
        })?;
        if provider.implementation != wanted {
            let summary = format!("{} serves the device in place of {}", name(provider.implementation), name(wanted));
            return Err(Trouble::new(Kind::Fault, summary).with_log(provider.path));
        }

        let domain = Domain::new(&Device::open(&device)?)?;
        let links = (0..links).map(|_| Link::new(&domain, timeout)).collect::<Result<_>>()?;
        Ok(Self { links, domain, provider, libibverbs: survey.libibverbs.and_then(|library| library.release) })
    }

    fn describe(&self) -> Result<(Machine, Provider)> {
        let device = self.domain.device();
        let mut description = device::describe(device)?;
        description.capabilities.retain(|&it| it != Capability::Counters || description.counters.is_some());
        let way = Way::Verbs(Verbs { thread_domain: true, ..Verbs::default() });
        let thread_domains = is_offered(Endpoint::new(&self.domain, &Options { way, ..link::options(1) }))?;
        let region = Region::new(&self.domain, 1, Access::Local)?;
        let inline_writes = description.has(Capability::RdmaWrite)
            && description.limits.inline_bytes > device.limits().inline_bytes
            && is_offered(SharedQueues::new(&self.domain, &link::options(1), region, true))?;
        let (sysfs, system) = (Sysfs::locate(), uname());
        let machine = Machine {
            instance_type: sysfs.instance_type(),
            processor: fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| processor(&text)),
            architecture: env::consts::ARCH.to_owned(),
            kernel: system.release().to_string_lossy().into_owned(),
            driver: sysfs.driver_version(),
            firmware: description.firmware,
            pci_device_id: device.part(),
            simulated: sysfs.attribute(device.name(), "node_desc").is_some_and(|text| text.starts_with("efa-sim")),
            efa_doctor: env!("CARGO_PKG_VERSION").to_owned(),
        };
        let provider = Provider {
            implementation: self.provider.implementation,
            version: self.provider.version.clone(),
            libibverbs: self.libibverbs.clone(),
            limits: description.limits,
            narrow_inline_bytes: device.limits().inline_bytes,
            capabilities: description.capabilities,
            counters: description.counters,
            thread_domains,
            inline_writes,
        };
        Ok((machine, provider))
    }

    fn close(self) -> Result<()> {
        let device = self.domain.device().clone();
        drop(self);
        Ok(device.close()?)
    }
}

fn is_offered<T>(created: efa_rs::Result<T>) -> efa_rs::Result<bool> {
    match created {
        Err(efa_rs::Error::Call { errno: libc::EOPNOTSUPP, .. }) => Ok(false),
        created => created.map(|_| true),
    }
}

/// Arm's processors have no name in `/proc/cpuinfo`, only numbers.
fn processor(cpuinfo: &str) -> Option<String> {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
    };
    field("model name")
        .or_else(|| Some(format!("implementer {}, part {}", field("CPU implementer")?, field("CPU part")?)))
}

#[cfg(test)]
mod tests {
    use super::processor;

    #[test]
    fn processors_of_both_architectures_are_named() {
        assert_eq!(processor("model\t: 1\nmodel name\t: AMD EPYC 7R13\n").as_deref(), Some("AMD EPYC 7R13"));
        let arm = processor("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n");
        assert_eq!(arm.as_deref(), Some("implementer 0x41, part 0xd40"));
    }
}
