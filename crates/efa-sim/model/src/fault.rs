//! Faults on request: the `--fault` syntax, and the choice of what each one hits.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use fastrand::Rng;

use crate::identity::DeviceId;
use crate::{Errno, Status, kernel};

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// A work request completes with this status and does nothing.
    Status(Status, Choice),
    /// A datagram is sent and never arrives.
    UdLoss(Choice),
    Delay(Duration, Choice),
    CounterLag(Duration),
    /// A kernel command, or one of this name, fails and does nothing.
    Command(Errno, Option<String>, Choice),
    Vanish(DeviceId, Moment),
}

/// Which of the events that a fault could hit, it does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Nth(u64),
    Share(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Request(u64),
    Command(u64),
    After(Duration),
}

const ERRNOS: [(&str, Errno); 10] = [
    ("EAGAIN", Errno::AGAIN),
    ("EBUSY", Errno::BUSY),
    ("EFAULT", Errno::FAULT),
    ("EINVAL", Errno::INVAL),
    ("EIO", Errno::IO),
    ("ENOENT", Errno::NOENT),
    ("ENOMEM", Errno::NOMEM),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EPERM", Errno::PERM),
    ("EPROTONOSUPPORT", Errno::PROTONOSUPPORT),
];

/// The `key=value` pairs of one fault that have not been used yet.
struct Settings<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Settings<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let mut pairs = BTreeMap::new();
        for pair in text.split(',').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').ok_or_else(|| format!("`{pair}` is not KEY=VALUE"))?;
            if pairs.insert(key, value).is_some() {
                return Err(format!("`{key}` is given twice"));
            }
        }
        Ok(Self(pairs))
    }

    fn take<T>(&mut self, key: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        let parse = |value| parse(value).ok_or_else(|| format!("`{key}` must be {expected}, not `{value}`"));
        self.0.remove(key).map(parse).transpose()
    }

    fn ordinal(&mut self, key: &str) -> Result<Option<u64>, String> {
        self.take(key, "a count from 1", |value| value.parse().ok().filter(|&count| count > 0))
    }

    fn duration(&mut self, key: &str) -> Result<Option<Duration>, String> {
        let parse = |value: &str| humantime::parse_duration(value).ok().filter(|time| time.as_secs() <= 86_400);
        self.take(key, "a time of up to a day, such as 5ms", parse)
    }

    fn time(&mut self) -> Result<Duration, String> {
        self.duration("time")?.ok_or_else(|| "`time` is missing".to_owned())
    }

    fn choice(&mut self) -> Result<Choice, String> {
        let share =
            self.take("share", "from 0 to 1", |value| value.parse().ok().filter(|share| (0.0..=1.0).contains(share)))?;
        match (self.ordinal("nth")?, share) {
            (Some(_), Some(_)) => Err("give `nth` or `share`, not both".to_owned()),
            (Some(nth), None) => Ok(Choice::Nth(nth)),
            (None, share) => Ok(Choice::Share(share.unwrap_or(1.0))),
        }
    }

    fn command(&mut self) -> Result<Fault, String> {
        let errnos = format!("a number or one of {}", ERRNOS.map(|(name, _)| name).join(", "));
        let errno = self.take("errno", &errnos, |value| {
            let named = ERRNOS.iter().find(|(name, _)| *name == value).map(|&(_, errno)| errno);
            named.or_else(|| value.parse().ok().filter(|code| (1..4096).contains(code)).map(Errno::from_raw_os_error))
        })?;
        let names: Vec<_> = kernel::command_names().collect();
        let name = self.take("name", &format!("one of {}", names.join(", ")), |value| {
            names.contains(&value).then(|| value.to_owned())
        })?;
        Ok(Fault::Command(errno.unwrap_or(Errno::NOMEM), name, self.choice()?))
    }

    fn vanish(&mut self) -> Result<Fault, String> {
        let device = self.take("device", "a device's index", |value| value.parse().ok())?;
        let moment = match (self.ordinal("request")?, self.ordinal("command")?, self.duration("after")?) {
            (Some(nth), None, None) => Moment::Request(nth),
            (None, Some(nth), None) => Moment::Command(nth),
            (None, None, Some(time)) => Moment::After(time),
            _ => return Err("give one of `request`, `command` and `after`".to_owned()),
        };
        Ok(Fault::Vanish(DeviceId(device.unwrap_or(0)), moment))
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, settings) = text.split_once(':').unwrap_or((text, ""));
        let mut settings = Settings::parse(settings)?;
        let fault = match kind {
            "status" => {
                let parse = |value: &str| Status::parse(value).filter(|&status| status != Status::OK);
                let status = settings.take("code", "from 1 to 255, or a status's name", parse)?;
                Self::Status(status.ok_or("`code` is missing")?, settings.choice()?)
            }
            "ud-loss" => Self::UdLoss(settings.choice()?),
            "delay" => Self::Delay(settings.time()?, settings.choice()?),
            "counter-lag" => Self::CounterLag(settings.time()?),
            "command" => settings.command()?,
            "vanish" => settings.vanish()?,
            _ => {
                let kinds = "status, ud-loss, delay, counter-lag, command and vanish";
                return Err(format!("the kinds of fault are {kinds}"));
            }
        };
        match settings.0.keys().next() {
            Some(key) => Err(format!("`{kind}` has no setting `{key}`")),
            None => Ok(fault),
        }
    }
}

/// What the faults do to one work request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fate {
    pub status: Option<Status>,
    pub lost: bool,
    pub delay: Duration,
}

/// The run's faults, each with the count of events that it could have hit.
pub(crate) struct Injector {
    faults: Vec<(Fault, u64)>,
    command_rng: Rng,
    /// Devices whose moment has come, for the machine to remove.
    pub vanishing: Vec<DeviceId>,
}

fn hits(choice: Choice, seen: &mut u64, rng: &mut Rng) -> bool {
    *seen += 1;
    match choice {
        Choice::Nth(nth) => *seen == nth,
        Choice::Share(share) => rng.f64() < share,
    }
}

impl Injector {
    pub fn new(faults: &[Fault], seed: u64) -> Self {
        let faults = faults.iter().map(|fault| (fault.clone(), 0)).collect();
        Self { faults, command_rng: Rng::with_seed(seed), vanishing: Vec::new() }
    }

    /// Each QP brings its own generator, so that its fate does not depend on how QPs interleave.
    pub fn on_request(&mut self, datagram: bool, rng: &mut Rng) -> Fate {
        let mut fate = Fate::default();
        for (fault, seen) in &mut self.faults {
            match *fault {
                Fault::Status(status, choice) if hits(choice, seen, rng) => fate.status = Some(status),
                Fault::UdLoss(choice) if datagram && hits(choice, seen, rng) => fate.lost = true,
                Fault::Delay(time, choice) if hits(choice, seen, rng) => fate.delay += time,
                Fault::Vanish(device, Moment::Request(nth)) if hits(Choice::Nth(nth), seen, rng) => {
                    self.vanishing.push(device)
                }
                _ => {}
            }
        }
        fate
    }

    pub fn on_command(&mut self, name: &str) -> Option<Errno> {
        let (mut failure, rng) = (None, &mut self.command_rng);
        for (fault, seen) in &mut self.faults {
            match fault {
                Fault::Command(errno, only, choice)
                    if only.as_ref().is_none_or(|only| only == name) && hits(*choice, seen, rng) =>
                {
                    failure = Some(*errno);
                }
                Fault::Vanish(device, Moment::Command(nth)) if hits(Choice::Nth(*nth), seen, rng) => {
                    self.vanishing.push(*device)
                }
                _ => {}
            }
        }
        failure
    }

    /// Returns whether a fault is still waiting for its time.
    pub fn on_time(&mut self, elapsed: Duration) -> bool {
        let mut waiting = false;
        self.faults.retain(|(fault, _)| match *fault {
            Fault::Vanish(device, Moment::After(time)) if time <= elapsed => {
                self.vanishing.push(device);
                false
            }
            Fault::Vanish(_, Moment::After(_)) => {
                waiting = true;
                true
            }
            _ => true,
        });
        waiting
    }

    pub fn counter_lag(&self) -> Duration {
        let lag = |(fault, _): &(Fault, u64)| {
            if let Fault::CounterLag(time) = fault { Some(*time) } else { None }
        };
        self.faults.iter().filter_map(lag).sum()
    }
}
