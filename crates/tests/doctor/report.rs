// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What the doctor prints, and the checks on it that all tests share.

use std::process::Output;

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::describe;

const MANUAL: &str = include_str!("../../../man/efa-doctor.1");

/// A report as JSON.
pub struct Report {
    pub json: Value,
    /// What `efa-sim` saw, where the test asked for that.
    pub stats: Value,
}

impl Report {
    /// Parses the doctor's output, and checks what must hold of every report.
    pub fn of(output: &Output) -> Result<Self> {
        let json: Value = serde_json::from_slice(&output.stdout).with_context(|| describe(output))?;
        let findings = list(&json["findings"]);
        let (healthy, status) = match findings.iter().any(|finding| finding["severity"] == "problem") {
            true => (Some(false), 1),
            false if findings.iter().any(|finding| finding["id"] == "cannot-tell") => (None, 2),
            false => (Some(true), 0),
        };
        assert_eq!((&json["version"], &json["healthy"]), (&1.into(), &healthy.into()), "{json:#}");
        assert_eq!(output.status.code(), Some(status), "{}", describe(output));
        for finding in findings {
            assert!(text(&finding["fix"]).ends_with('.'), "no fix: {finding:#}");
            let id = text(&finding["id"]).replace('-', r"\-");
            assert!(MANUAL.split([' ', '\n']).any(|word| word == id), "undocumented: {finding:#}");
        }
        Ok(Self { json, stats: Value::Null })
    }

    /// Parses the first report in a text that may go on.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let json = serde_json::Deserializer::from_slice(text).into_iter().next().and_then(Result::ok);
        Ok(Self { json: json.with_context(|| String::from_utf8_lossy(text).into_owned())?, stats: Value::Null })
    }

    /// The ids of the findings that are problems.
    pub fn problem_ids(&self) -> Vec<&str> {
        let problems = self.findings().into_iter().filter(|finding| finding["severity"] == "problem");
        problems.map(|finding| text(&finding["id"])).collect()
    }

    /// The first finding of this kind says these things, whatever other findings there are.
    #[track_caller]
    pub fn assert_has(&self, id: &str, in_summary: &str, in_fix: &str) {
        let found = self.findings().into_iter().find(|finding| finding["id"] == id);
        assert_says(found.unwrap_or_else(|| panic!("no {id}: {:#}", self.json)), in_summary, in_fix);
    }

    /// All findings but those on locked memory, which depend on who runs the tests.
    pub fn findings(&self) -> Vec<&Value> {
        let is_wanted = |finding: &&Value| !text(&finding["id"]).starts_with("memlock-");
        list(&self.json["findings"]).iter().filter(is_wanted).collect()
    }

    /// There is no finding at all.
    #[track_caller]
    pub fn assert_healthy(&self) {
        assert!(self.findings().is_empty(), "{:#}", self.json);
    }

    /// There are problems, all of this kind, and the first says these things.
    #[track_caller]
    pub fn assert_finds(&self, id: &str, in_summary: &str, in_fix: &str) -> &Value {
        let problems = self.findings();
        let is_of_kind = |finding: &&Value| finding["id"] == id && finding["severity"] == "problem";
        assert!(!problems.is_empty() && problems.iter().all(is_of_kind), "not just {id}: {:#}", self.json);
        assert_says(problems[0], in_summary, in_fix);
        problems[0]
    }

    /// There is just this one finding, which is a warning and says these things.
    #[track_caller]
    pub fn assert_warns(&self, id: &str, in_summary: &str, in_fix: &str) -> &Value {
        let [finding] = self.findings()[..] else { panic!("not just {id}: {:#}", self.json) };
        assert_eq!([&finding["id"], &finding["severity"]], [id, "warning"], "{finding:#}");
        assert_says(finding, in_summary, in_fix);
        finding
    }

    /// There is no problem, and the report is not healthy either, for a reason that says these things.
    #[track_caller]
    pub fn assert_cannot_tell(&self, in_summary: &str, in_fix: &str) {
        assert_eq!(self.json.get("healthy"), Some(&Value::Null), "{:#}", self.json);
        self.assert_has("cannot-tell", in_summary, in_fix);
    }

    /// The names of a device's tests with this result, separated by spaces.
    pub fn tests(&self, device: usize, result: &str) -> String {
        let tests = list(&self.json["devices"][device]["tests"]).iter();
        let names = tests.filter(|test| test["result"] == result).map(|test| text(&test["name"]));
        names.collect::<Vec<_>>().join(" ")
    }
}

#[track_caller]
fn assert_says(finding: &Value, in_summary: &str, in_fix: &str) {
    assert!(text(&finding["summary"]).contains(in_summary), "no {in_summary:?} in {finding:#}");
    assert!(text(&finding["fix"]).contains(in_fix), "no {in_fix:?} in {finding:#}");
}

/// Asserts that a text has each of these phrases, however its lines are broken and padded.
#[track_caller]
pub fn assert_reads(text: &str, phrases: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in\n{text}");
    }
}

/// The items of a JSON array.
#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

/// The contents of a JSON string.
#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}"))
}

/// The doctor could not make its check, and says why.
#[track_caller]
pub fn assert_refused(output: &Output, expected: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{message}");
    assert!(message.contains(expected), "{message}");
}
