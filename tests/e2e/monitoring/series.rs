//! As much of Prometheus's text format and of its query language as the monitoring files use.

use std::collections::BTreeMap;

use regex_lite::Regex;

/// The labels that Prometheus adds when it scrapes.
const TARGET_LABELS: [&str; 2] = ["job", "instance"];

/// The groups of each match of `pattern`. One that took no part is empty.
fn matches<const N: usize>(pattern: &str, text: &str) -> Vec<[String; N]> {
    let groups = |found: regex_lite::Captures| {
        std::array::from_fn(|index| found.get(index + 1).map_or("", |group| group.as_str()).into())
    };
    Regex::new(pattern).unwrap().captures_iter(text).map(groups).collect()
}

#[derive(Debug)]
pub struct Selector {
    pub name: String,
    /// Each is a label, an operator, and a value or alternatives between `|`.
    matchers: Vec<[String; 3]>,
}

impl Selector {
    pub fn all_in(query: &str) -> Vec<Self> {
        let selector = |[name, labels]: [String; 2]| Self {
            name,
            matchers: matches(r#"(\w+)\s*(=~|!~|!=|=)\s*"([^"]*)""#, &labels),
        };
        matches(r"(infralb_\w+)(\{[^}]*\})?", query).into_iter().map(selector).collect()
    }

    pub fn selects(&self, series: &Series) -> bool {
        self.matchers.iter().all(|[label, operator, values]| {
            values.split('|').any(|value| series.label(label) == value) != operator.starts_with('!')
        })
    }

    /// Each label and value that it names.
    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.matchers
            .iter()
            .flat_map(|[label, _, values]| values.split('|').map(|value| (label.as_str(), value)))
    }
}

#[derive(Debug)]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub is_zero: bool,
}

impl PartialEq for Series {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.labels == other.labels
    }
}

impl Series {
    pub fn parse(line: &str) -> Self {
        let Selector { name, matchers } = Selector::all_in(line).remove(0);
        let mut labels: BTreeMap<_, _> =
            matchers.into_iter().map(|[label, _, value]| (label, value)).collect();
        labels.extend(TARGET_LABELS.map(|label| (label.into(), "any".into())));
        Self { name, labels, is_zero: line.ends_with(" 0") }
    }

    pub fn all_in(scraped: &str) -> Vec<Self> {
        scraped.lines().filter(|line| line.starts_with("infralb_")).map(Self::parse).collect()
    }

    pub fn label(&self, label: &str) -> &str {
        self.labels.get(label).map_or("", String::as_str)
    }
}

/// The labels in the `by` clauses of `query`.
pub fn grouped_by(query: &str) -> Vec<String> {
    let clauses = matches(r"\bby \(([^)]*)\)", query);
    clauses.iter().flat_map(|[labels]| labels.split(", ").map(String::from)).collect()
}

/// The labels in an alert's annotations or a panel's legend.
pub fn shown_by(template: &str) -> Vec<String> {
    matches::<1>(r"\{\{\s*(?:\$labels\.)?(\w+)", template).concat()
}
