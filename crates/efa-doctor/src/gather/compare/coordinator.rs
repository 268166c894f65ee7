// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Leads the comparison: first the checks, then the measurements, and last the study of the device.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use super::cases::{Case, THREADS};
use super::ends::{Ends, LONGEST_ORDER, refusal, unless_halted};
use super::experiments::GUESSES;
use super::facts::{Check, Comparison, Experiment, Figure, Grade, Machine, Outcome, Provider, Rival, Rivals};
use super::noise::{FEWEST_PAIRS, Ratio, median};
use super::protocol::Order;
use super::timing::{self, TRIALS};
use super::trouble::{Kind, Result};
use crate::gather::peer::coordinator::{PROGRESS_INTERVAL, progress};
use crate::gather::peer::facts::{Both, Side};
use crate::gather::peer::interrupt;
use crate::words::name;

/// How long the run may go on beyond its duration. With the default, and a last order that hangs, it is under ten minutes.
const OVERTIME: Duration = Duration::from_secs(7 * 60);
/// Enough for each end to go round its rings twice, since a ring's phase changes with each lap.
const FEWEST_TURNS: usize = 24;
/// The time of a case of errors does not grow with its turns, so nothing else would bound them.
const MOST_TURNS: usize = 1 << 20;
/// A provider's pass ends after this many failures, each of which may have taken a timeout.
const MOST_FAILURES: usize = 3;
/// A device may lose a datagram, so a case of UD gets this many attempts.
const DATAGRAM_ATTEMPTS: usize = 3;
const LONGEST_TIMING: Duration = Duration::from_secs(60);
const MOST_PAIRS: usize = 40;
const FEWEST_LAPS: usize = 3;

/// What the user asked for.
pub struct Options {
    /// Runs a program on the other host. If it is empty, both ends are on this one.
    pub command: Vec<OsString>,
    /// The device of each end, or none for the first that opens.
    pub devices: Both<Option<String>>,
    /// A text that the name of each case to run must have.
    pub only: Option<String>,
    /// How long to repeat the checks.
    pub duration: Duration,
    /// How long to wait for each completion.
    pub timeout: Duration,
    pub control: bool,
    pub with_speed: bool,
}

/// Compares the providers. An error means that not even the stock one could open the devices.
pub fn run(options: &Options) -> anyhow::Result<Comparison> {
    let mut cases = Case::all();
    cases.retain(|case| options.only.as_ref().is_none_or(|text| case.name().contains(text)));
    ensure!(!cases.is_empty(), "no check has that in its name: `efa-doctor compare --verbose` lists them");
    interrupt::guarded(|| {
        let &Options { ref command, ref devices, duration, timeout, control, .. } = options;
        progress("Starting both ends...");
        let mut ends = Ends::start(command, devices.clone(), control, timeout, Instant::now() + duration + OVERTIME)?;
        let (hosts, stock) = describe(&mut ends, Rival::Stock).map_err(refusal)?;
        let lack = |case: &Case| Side::BOTH.into_iter().find_map(|side| case.lack(&stock[side]));
        if let Some(lacks) = cases.iter().map(lack).collect::<Option<Vec<_>>>() {
            bail!("no check with that in its name can run, because the stock provider offers no {} here", lacks[0]);
        }
        let facts = Comparison {
            control,
            only: options.only.clone(),
            through_command: !command.is_empty(),
            hosts,
            providers: Rivals { stock: Some(stock), ours: None },
            checks: Vec::new(),
            speed: Vec::new(),
            profile: None,
            experiments: Vec::new(),
            interruption: None,
        };
        let mut run = Run { ends, facts, last_progress: None };
        run.facts.interruption = run.all(cases, options).err();
        Ok(run.facts)
    })
}

fn describe(ends: &mut Ends, rival: Rival) -> Result<(Both<Machine>, Both<Provider>)> {
    ends.open(rival, 1)?;
    let Both { local, remote } = ends.ask::<(Machine, Provider)>(&Order::Describe)?;
    ends.close()?;
    Ok((Both { local: local.0, remote: remote.0 }, Both { local: local.1, remote: remote.1 }))
}

/// A case, with how much of it the next pass does.
struct Task {
    case: Case,
    /// Its place in [`Comparison::checks`].
    check: usize,
    first_turn: usize,
    turns: usize,
    /// The longer of the providers' times for those turns.
    took: Duration,
}

/// The error of each method is trouble that ends the run. Any other goes into `facts`.
struct Run {
    ends: Ends,
    facts: Comparison,
    last_progress: Option<Instant>,
}

/// The place in [`Comparison::checks`] of the one for opening and closing the devices.
const OPENING: usize = 0;

impl Run {
    fn all(&mut self, cases: Vec<Case>, options: &Options) -> Result<()> {
        self.add_check("open-and-close".to_owned());
        self.outcome(OPENING, Rival::Stock).result = Grade::Passed;
        match unless_halted(describe(&mut self.ends, Rival::Ours))? {
            Ok((_, ours)) => {
                self.facts.providers.ours = Some(ours);
                self.outcome(OPENING, Rival::Ours).result = Grade::Passed;
                self.check(cases, options.duration)?;
            }
            Err(trouble) => self.outcome(OPENING, Rival::Ours).fail(trouble),
        }
        let is_deep = |end: &&Provider| {
            end.limits.send_depth.min(end.limits.receive_depth).min(end.limits.cq_depth / 2) >= timing::DEPTH
        };
        if options.with_speed && self.is_sound() && self.offers(|_| true).iter().all(is_deep) {
            self.time(options.duration.min(LONGEST_TIMING))?;
        }
        // Ours shows more of a device than an old stock provider does, but only a sound witness will do.
        match [Rival::Ours, Rival::Stock].into_iter().find(|&rival| self.failures(rival) == 0) {
            Some(witness) => self.study(witness),
            None => Ok(()),
        }
    }

    fn add_check(&mut self, name: String) -> usize {
        self.facts.checks.push(Check { name, outcomes: Rivals::default() });
        self.facts.checks.len() - 1
    }

    fn outcome(&mut self, check: usize, rival: Rival) -> &mut Outcome {
        &mut self.facts.checks[check].outcomes[rival]
    }

    fn failures(&self, rival: Rival) -> usize {
        self.facts.checks.iter().filter(|check| check.outcomes[rival].result == Grade::Failed).count()
    }

    fn is_sound(&self) -> bool {
        Rival::BOTH.into_iter().all(|rival| self.failures(rival) == 0)
    }

    /// The providers of both ends, for each rival that is wanted.
    fn offers(&self, is_wanted: impl Fn(Rival) -> bool) -> Vec<&Provider> {
        let rivals = Rival::BOTH.into_iter().filter(|&rival| is_wanted(rival));
        rivals.flat_map(|rival| &self.facts.providers[rival]).flat_map(|ends| [&ends.local, &ends.remote]).collect()
    }

    fn lack(&self, case: &Case, rival: Rival) -> Option<&'static str> {
        self.offers(|it| it == rival).into_iter().find_map(|end| case.lack(end))
    }

    fn show(&mut self, text: impl FnOnce(&Comparison) -> String) {
        if self.last_progress.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL) {
            progress(text(&self.facts));
            self.last_progress = Some(Instant::now());
        }
    }

    /// Makes one short pass over the cases with each provider, and then longer ones until the time is up or ours
    /// has fallen short. A failure of the stock provider does not shorten the soak of ours.
    fn check(&mut self, cases: Vec<Case>, duration: Duration) -> Result<()> {
        let start = Instant::now();
        let task = |case: Case| Task {
            case,
            check: self.add_check(case.name()),
            first_turn: 0,
            turns: FEWEST_TURNS,
            took: Duration::ZERO,
        };
        let mut tasks: Vec<_> = cases.into_iter().map(task).collect();
        loop {
            Rival::BOTH.into_iter().try_for_each(|rival| self.pass(&mut tasks, rival, start + duration))?;
            let left = duration.saturating_sub(start.elapsed());
            // The next pass would replace what the two have seen.
            let is_short = self.failures(Rival::Ours) != 0 || self.facts.checks.iter().any(Check::ends_differently);
            if left.is_zero() || is_short || tasks.iter().all(|task| task.took.is_zero()) {
                return Ok(());
            }
            let share = (left / (2 * tasks.len() as u32)).min(LONGEST_ORDER);
            for task in &mut tasks {
                task.first_turn += task.turns;
                task.turns = scaled(task.turns, task.took, share).clamp(FEWEST_TURNS, MOST_TURNS);
                task.took = Duration::ZERO;
            }
        }
    }

    fn pass(&mut self, tasks: &mut [Task], rival: Rival, end: Instant) -> Result<()> {
        let mut is_open = false;
        for task in tasks {
            let Task { case, check, first_turn, turns, .. } = *task;
            if let Some(lack) = self.lack(&case, rival) {
                let outcome = self.outcome(check, rival);
                (outcome.result, outcome.detail) = (Grade::Lacking, format!("no {lack}"));
                continue;
            }
            if self.failures(rival) >= MOST_FAILURES {
                break;
            }
            if self.outcome(check, rival).result == Grade::Failed {
                continue;
            }
            self.show(|facts| {
                let transfers: u64 = facts.checks.iter().map(|check| check.outcomes[rival].transfers).sum();
                let left = match end.saturating_duration_since(Instant::now()).as_secs() {
                    0 => "the last pass".to_owned(),
                    seconds => format!("{seconds} s to go"),
                };
                format!("Correct? {transfers} transfers checked on {}, {left}: {}...", name(rival), case.name())
            });
            let plan = case.plan(&self.offers(|rival| self.lack(&case, rival).is_none()));
            let order = Order::Exercise { case, plan, first_turn, turns };
            let mut attempts = DATAGRAM_ATTEMPTS;
            let result = loop {
                let opened = if is_open { Ok(()) } else { self.ends.open(rival, THREADS) };
                let start = Instant::now();
                let result = unless_halted(opened.and_then(|()| self.ends.ask::<String>(&order)))?;
                (is_open, attempts) = (result.is_ok(), attempts - 1);
                match result {
                    Err(trouble) if trouble.kind == Kind::Loss && attempts > 0 => {
                        self.outcome(check, rival).losses += 1
                    }
                    result => break result.inspect(|_| task.took = task.took.max(start.elapsed())),
                }
            };
            let outcome = self.outcome(check, rival);
            match result {
                Ok(Both { local, remote }) => {
                    let seen = [local, remote].into_iter().filter(|seen| !seen.is_empty()).collect::<Vec<_>>();
                    (outcome.result, outcome.detail) = (Grade::Passed, seen.join("; "));
                    outcome.transfers += (turns * case.transfers()) as u64;
                }
                Err(trouble) => outcome.fail(trouble),
            }
        }
        if let Some(Err(trouble)) = is_open.then(|| unless_halted(self.ends.close())).transpose()? {
            self.outcome(OPENING, rival).fail(trouble);
        }
        Ok(())
    }

    /// Times the providers in pairs of turns. Each turn has new processes and QPs, so that their luck is part of the noise.
    fn time(&mut self, duration: Duration) -> Result<()> {
        let (start, check) = (Instant::now(), self.add_check("timing".to_owned()));
        let share = (duration / (2 * MOST_PAIRS as u32)).min(LONGEST_ORDER);
        let (mut pairs, mut laps) = (Vec::<Rivals<Vec<f64>>>::new(), FEWEST_LAPS);
        self.last_progress = None;
        while pairs.len() < FEWEST_PAIRS || (pairs.len() < MOST_PAIRS && start.elapsed() < duration) {
            self.show(|_| format!("Faster? Pair of turns {}, of {FEWEST_PAIRS} to {MOST_PAIRS}...", pairs.len() + 1));
            let (mut pair, mut took, mut rivals) = (Rivals::default(), Duration::ZERO, Rival::BOTH);
            // Neither provider always goes first.
            rivals.rotate_left(pairs.len() % 2);
            for rival in rivals {
                let turn = self.ends.open(rival, 1).and_then(|()| {
                    let start = Instant::now();
                    pair[rival] = self.ends.ask(&Order::Time { laps })?.local;
                    took = took.max(start.elapsed());
                    self.ends.close()
                });
                if let Err(trouble) = unless_halted(turn)? {
                    self.outcome(check, rival).fail(trouble);
                    return Ok(());
                }
                self.outcome(check, rival).result = Grade::Passed;
            }
            pairs.push(pair);
            laps = scaled(laps, took, share).max(FEWEST_LAPS);
        }
        let figure = |(trial, (measure, batch)): (usize, _)| {
            let typical = |rival| median(&mut pairs.iter().map(|pair| pair[rival][trial]).collect::<Vec<_>>());
            let nanoseconds = Rivals { stock: typical(Rival::Stock), ours: typical(Rival::Ours) };
            let speedup = Ratio::of(pairs.iter().map(|pair| pair.stock[trial] / pair.ours[trial]).collect());
            Figure { measure, batch, nanoseconds, speedup }
        };
        self.facts.speed = TRIALS.into_iter().enumerate().map(figure).collect();
        Ok(())
    }

    /// Reads the local device's profile, and makes the experiments on it.
    fn study(&mut self, witness: Rival) -> Result<()> {
        progress("What is this device? Reading its limits, and making experiments...");
        self.ends.open(witness, 0)?;
        self.ends.ask_one::<()>(Side::Remote, Order::Close)?;
        self.facts.profile = Some(self.ends.ask_one(Side::Local, Order::Profile)?);
        for (index, guess) in GUESSES.iter().enumerate() {
            let (device, obstacle) = match self.ends.ask_one(Side::Local, Order::Experiment(index)) {
                Ok(answer) => (Some(answer), None),
                Err(trouble) if trouble.kind < Kind::Death => (None, Some(trouble.summary)),
                Err(trouble) => return Err(trouble),
            };
            let (topic, question, model) = (guess.topic, guess.question, guess.model);
            self.facts.experiments.push(Experiment { topic, question, model, device, obstacle });
        }
        self.ends.ask_one(Side::Local, Order::Close)
    }
}

/// How much work takes the `wanted` time, if `amount` `took` so long. It grows by steps, since a short time is inexact.
fn scaled(amount: usize, took: Duration, wanted: Duration) -> usize {
    const MOST_GROWTH: f64 = 32.0;
    if took.is_zero() { amount } else { (amount as f64 * wanted.div_duration_f64(took).min(MOST_GROWTH)) as usize }
}
