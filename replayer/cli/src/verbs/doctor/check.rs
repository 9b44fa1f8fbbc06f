//! One thing that was looked for, and what came of it.

use std::fmt::Display;

use commtrace_report::plain;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// It is there, and does less than it could.
    Limited,
    Missing,
    /// It cannot be tried without something else that is missing.
    Unchecked,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    found: String,
    version: Option<String>,
    path: Option<String>,
    /// What does not work for want of it.
    cost: Option<&'static str>,
    fix: Option<String>,
}

impl Check {
    pub fn ok(name: &'static str, found: impl Display) -> Self {
        Self { name, status: Status::Ok, found: found.to_string(), version: None, path: None, cost: None, fix: None }
    }

    /// For a program or a library.
    pub fn installed(name: &'static str, version: &str, path: &str) -> Self {
        Self::ok(name, format_args!("{version} at {path}")).version(version).path(path)
    }

    pub fn unchecked(name: &'static str, needs: &str) -> Self {
        Self { status: Status::Unchecked, ..Self::ok(name, format_args!("it needs {needs}")) }
    }

    pub fn missing(name: &'static str, found: impl Display, cost: &'static str, fix: impl Display) -> Self {
        Self { status: Status::Missing, cost: Some(cost), fix: Some(fix.to_string()), ..Self::ok(name, found) }
    }

    pub fn limited(self, flaw: impl Display, cost: &'static str, fix: impl Display) -> Self {
        let (found, fix) = (format!("{}; {flaw}", self.found), Some(fix.to_string()));
        Self { status: Status::Limited, found, cost: Some(cost), fix, ..self }
    }

    pub fn version(self, version: &str) -> Self {
        Self { version: Some(version.to_owned()), ..self }
    }

    pub fn path(self, path: &str) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }

    pub fn text(&self) -> String {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Limited => "LIMITED",
            Status::Missing => "MISSING",
            Status::Unchecked => "unchecked",
        };
        let advice = [("so", self.cost), ("try", self.fix.as_deref())].into_iter();
        let advice = advice.filter_map(|(label, text)| Some(format!("{:23}{label}: {}\n", "", plain(text?))));
        format!("{:13}{status:10}{}\n{}", self.name, plain(&self.found), advice.collect::<String>())
    }
}
