//! The doctor's findings, as lines or as JSON.

use std::fmt::Display;

use serde::Serialize;

use super::capabilities::GpuFacts;
use crate::Result;
use crate::cli::output::{fail, json, say};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Sharing works, with a limit.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    name: &'static str,
    status: Verdict,
    /// Ends with the remedy, unless all is well.
    detail: String,
}

impl Check {
    pub fn ok(name: &'static str, detail: impl Display) -> Self {
        Self { name, status: Verdict::Ok, detail: detail.to_string() }
    }

    pub fn warning(name: &'static str, detail: impl Display) -> Self {
        Self { status: Verdict::Warning, ..Self::ok(name, detail) }
    }

    pub fn failed(name: &'static str, detail: impl Display) -> Self {
        Self { status: Verdict::Failed, ..Self::ok(name, detail) }
    }
}

#[derive(Serialize)]
pub struct Diagnosis {
    ok: bool,
    checks: Vec<Check>,
    pub gpus: Vec<GpuFacts>,
    #[serde(skip)]
    json: bool,
    /// The checks go on after a line is lost, since another doctor may be waiting for this one.
    #[serde(skip)]
    printed: Result<bool>,
}

impl Diagnosis {
    pub fn new(json: bool) -> Self {
        Self { ok: true, checks: Vec::new(), gpus: Vec::new(), json, printed: Ok(true) }
    }

    pub fn add(&mut self, check: Check) {
        let status = match check.status {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        if !self.json && self.printed.is_ok() {
            self.printed = say(format_args!("{status:8}{:11}{}", check.name, check.detail));
        }
        self.ok &= check.status != Verdict::Failed;
        self.checks.push(check);
    }

    pub fn is_fine(&self, name: &str) -> bool {
        !self.checks.iter().any(|check| check.name == name && check.status == Verdict::Failed)
    }

    /// Returns the exit status.
    pub fn finish(self) -> i32 {
        let ending = match (self.json, self.ok) {
            (true, _) => json(&self, true),
            (false, true) => "No check failed.".into(),
            (false, false) => "A check failed. Its line says what to do.".into(),
        };
        match self.printed.and_then(|_| say(ending)) {
            Ok(_) => i32::from(!self.ok),
            Err(error) => fail("doctor", error),
        }
    }
}
