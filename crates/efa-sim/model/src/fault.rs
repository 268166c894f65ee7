// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The faults that a user can ask for, and their syntax.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use rustix::io::Errno;

use crate::status::Status;

/// Something that is to go wrong.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// A work request completes with this status and does nothing.
    Status(Status, Choice),
    /// A datagram is sent and never arrives.
    UdLoss(Choice),
    /// An SRD request arrives, and its acknowledgement never does.
    AckLoss(Choice),
    /// A work request is held back for this long.
    Delay(Duration, Choice),
    /// Each change to a completion counter takes this long to reach memory.
    CounterLag(Duration),
    /// A front end's command, or one of this name, fails and does nothing.
    Command(Errno, Option<String>, Choice),
    /// A NIC's firmware stops answering. The index picks one of the NICs that the fault applies to.
    FirmwareHang(Option<usize>, Moment),
}

/// Which of the events that a fault could hit, it does hit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// Only this one, counting from 1.
    Nth(u64),
    /// Each with this probability.
    Share(f64),
}

/// When a NIC stops working.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// At this work request, counting from 1.
    Request(u64),
    /// At this command, counting from 1.
    Command(u64),
    /// Once this much time has passed.
    After(Duration),
}

impl Fault {
    /// Whether the seed decides what the fault hits.
    pub(crate) fn is_random(&self) -> bool {
        let (Self::Status(_, choice)
        | Self::UdLoss(choice)
        | Self::AckLoss(choice)
        | Self::Delay(_, choice)
        | Self::Command(_, _, choice)) = self
        else {
            return false;
        };
        matches!(*choice, Choice::Share(share) if 0.0 < share && share < 1.0)
    }

    /// Checks what the syntax cannot: that the fault can hit something. `devices` is the number of
    /// NICs that it applies to, and `commands` are the names that the front end knows.
    pub fn check(&self, devices: usize, commands: &[&str], passive: bool) -> Result<(), String> {
        match self {
            Self::FirmwareHang(Some(index), _) if *index >= devices => {
                Err(format!("there is no device {index} for the fault to hit: they count from 0"))
            }
            Self::Command(_, Some(name), _) if !commands.contains(&name.as_str()) => {
                Err(format!("`name` must be one of {}, not `{name}`", commands.join(", ")))
            }
            Self::Status(..) | Self::UdLoss(_) | Self::AckLoss(_) | Self::Delay(..) if passive => {
                Err("--passive runs no work requests for a fault to hit".into())
            }
            _ => Ok(()),
        }
    }
}

/// The most faults that can be in force at once. Each is looked at for every request.
pub const MAX_FAULTS: usize = 4096;

/// What [`parse_time`] accepts, for error messages.
pub const TIME_SYNTAX: &str = "a time of up to a day, such as 5ms";

/// Reads a time such as `5ms`. The limit of a day keeps every sum of times from overflowing.
pub fn parse_time(text: &str) -> Option<Duration> {
    // humantime panics on a sum that just overflows, which takes more digits than a day does.
    let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= 15;
    is_short.then(|| humantime::parse_duration(text).ok())?.filter(|time| time.as_secs() <= 86_400)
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
        self.take(key, TIME_SYNTAX, parse_time)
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
        let name = self.0.remove("name").map(str::to_owned);
        Ok(Fault::Command(errno.unwrap_or(Errno::NOMEM), name, self.choice()?))
    }

    fn firmware_hang(&mut self) -> Result<Fault, String> {
        let device = self.take("device", "a device's index", |value| value.parse().ok())?;
        let moment = match (self.ordinal("request")?, self.ordinal("command")?, self.duration("after")?) {
            (Some(nth), None, None) => Moment::Request(nth),
            (None, Some(nth), None) => Moment::Command(nth),
            (None, None, time) => Moment::After(time.unwrap_or_default()),
            _ => return Err("give only one of `request`, `command` and `after`".to_owned()),
        };
        Ok(Fault::FirmwareHang(device, moment))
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
            "ack-loss" => Self::AckLoss(settings.choice()?),
            "delay" => Self::Delay(settings.time()?, settings.choice()?),
            "counter-lag" => Self::CounterLag(settings.time()?),
            "command" => settings.command()?,
            "firmware-hang" => settings.firmware_hang()?,
            _ => {
                let kinds = "status, ud-loss, ack-loss, delay, counter-lag, command and firmware-hang";
                return Err(format!("the kinds of fault are {kinds}"));
            }
        };
        match settings.0.keys().next() {
            Some(key) => Err(format!("`{kind}` has no setting `{key}`")),
            None => Ok(fault),
        }
    }
}
