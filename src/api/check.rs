//! Collects every bad field of a request, so that one reply lists them all.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use super::enums::Wire;
use crate::model::{
    Error, Labels, Reason, Result, Violation,
    name::{self, Rule},
    text::quote,
};

/// Keeps the error inside what gRPC clients accept in a trailer.
const MAX_LISTED: usize = 20;
/// The limit for one map. Decoded entries take ten times their size on the wire.
pub const MAX_ENTRIES: usize = 1_000;

/// Each method returns a placeholder for a bad value; [`Check::finish`] then discards the result.
#[derive(Default)]
pub struct Check(Vec<Violation>);

impl Check {
    pub fn bad(&mut self, field: impl Display, problem: impl Into<String>) {
        self.0.push(Violation { field: field.to_string(), problem: problem.into() });
    }

    pub fn required(&mut self, field: impl Display, value: String, rule: Rule) -> String {
        if value.is_empty() {
            self.bad(field, "is required");
        } else {
            self.follows(field, &value, rule);
        }
        value
    }

    pub fn optional(&mut self, field: impl Display, value: String, rule: Rule) -> Option<String> {
        (!value.is_empty()).then(|| self.required(field, value, rule))
    }

    pub fn follows(&mut self, field: impl Display, value: &str, rule: Rule) {
        if !(rule.holds)(value) {
            self.bad(field, format!("{} must be {}", quote(value), rule.expected));
        }
    }

    pub fn parsed<T: FromStr>(
        &mut self,
        field: impl Display,
        value: &str,
        expected: &str,
    ) -> Option<T> {
        let parsed = value.trim().parse().ok();
        if parsed.is_none() {
            self.bad(field, format!("{} must be {expected}", quote(value)));
        }
        parsed
    }

    /// `None` for the unspecified value.
    pub fn choice<T: Wire>(&mut self, field: impl Display, value: i32) -> Option<T> {
        let chosen = T::from_wire(value);
        if chosen.is_none() && value != 0 {
            self.bad(field, format!("{value} is not one of this enum's values"));
        }
        chosen
    }

    /// `None` for zero.
    pub fn port(&mut self, field: impl Display, value: i32) -> Option<u16> {
        match u16::try_from(value) {
            Ok(0) => None,
            Ok(port) => Some(port),
            Err(_) => {
                self.bad(field, format!("{value} must be from 1 to 65535"));
                None
            }
        }
    }

    pub fn required_port(&mut self, field: impl Display, value: i32) -> u16 {
        if value == 0 {
            self.bad(&field, "is required, from 1 to 65535");
        }
        self.port(field, value).unwrap_or_default()
    }

    /// Empties a list that is too long, which is then not examined further.
    pub fn at_most<T>(&mut self, field: &str, items: Vec<T>, limit: usize) -> Vec<T> {
        if items.len() <= limit {
            return items;
        }
        self.bad(field, format!("has {} entries, over the limit of {limit}", items.len()));
        Vec::new()
    }

    /// As [`Self::at_most`], for a map.
    pub fn map(&mut self, field: &str, map: BTreeMap<String, String>) -> Labels {
        if map.len() <= MAX_ENTRIES {
            return map.into();
        }
        self.too_many_entries(field);
        Labels::new()
    }

    pub fn too_many_entries(&mut self, map: &str) {
        self.bad(map, format!("has more entries than the limit of {MAX_ENTRIES}"));
    }

    pub fn labels(&mut self, field: &str, labels: BTreeMap<String, String>) -> Labels {
        let labels = self.map(field, labels);
        for (key, value) in &labels {
            self.follows(field, key, name::KEY);
            if !(name::WORD.holds)(value) {
                self.follows(format_args!("{field}[{}]", quote(key)), value, name::WORD);
            }
        }
        labels
    }

    pub fn finish<T>(self, value: T) -> Result<T> {
        let mut violations = self.0;
        if violations.is_empty() {
            return Ok(value);
        }
        let more = violations.split_off(violations.len().min(MAX_LISTED)).len();
        let mut listed: Vec<_> =
            violations.iter().map(|bad| format!("{} {}", bad.field, bad.problem)).collect();
        if more > 0 {
            listed.push(format!("and {more} more"));
        }
        let message = format!(
            "the request is invalid, so nothing was changed: {}. Correct it and call again.",
            listed.join("; ")
        );
        Err(Error { violations, ..Reason::InvalidField.error(message) })
    }
}
