//! The parts that the texts of `status` and `check` have in common.

use std::collections::HashMap;

use super::output::{BAD, WARN, columns};
use crate::model::text::{plain, some_of};

/// More causes than this would scroll the worst ones off the screen.
const MAX_CAUSES: usize = 20;

/// Joins the non-empty parts with a blank line.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

/// The first column is the namespace. As with kubectl, it shows only when `namespace` is empty.
pub fn fleet_table<const N: usize>(
    namespace: &str,
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> String {
    if rows.len() == 0 {
        return String::new();
    }
    let hidden = usize::from(!namespace.is_empty());
    columns(header.into_iter().skip(hidden), rows.map(|row| row.into_iter().skip(hidden)))
}

pub struct RowCause<'a> {
    /// The row's name.
    pub about: String,
    pub reason: &'a str,
    pub message: &'a str,
}

/// Each cause once, under the names of the rows that have it.
pub fn causes<'a>(causes: impl Iterator<Item = RowCause<'a>>) -> String {
    let mut order = Vec::new();
    let mut names: HashMap<_, Vec<_>> = HashMap::new();
    for RowCause { about, reason, message } in causes {
        let sharing = names.entry((reason, message)).or_default();
        if sharing.is_empty() {
            order.push((reason, message));
        }
        sharing.push(about);
    }
    let mut lines = Vec::new();
    for cause @ (reason, message) in order.iter().take(MAX_CAUSES) {
        let about = plain(&some_of(&names[cause]));
        lines.push(format!("{about}\n  {BAD}{}{BAD:#}: {}\n", plain(reason), plain(message)));
    }
    if order.len() > MAX_CAUSES {
        lines.push(format!(
            "… and {} more. `-o yaml` has every message.\n",
            order.len() - MAX_CAUSES
        ));
    }
    lines.concat()
}

pub fn problems(problems: &[String]) -> String {
    let line = |problem: &String| format!("{WARN}warning:{WARN:#} {}\n", plain(problem));
    problems.iter().map(line).collect()
}

/// Such as `2 orphans`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The start of a summary: how many clusters there are, and the `shares` of them that are not zero.
pub fn clusters(total: usize, namespace: &str, shares: &[(usize, &str)]) -> String {
    let shares = shares.iter().filter(|(count, _)| *count > 0);
    let shares: Vec<_> = shares.map(|(count, words)| format!("{count} {words}")).collect();
    match (total, namespace) {
        (0, "") => "No clusters".into(),
        (0, _) => format!("No clusters in the namespace {namespace} (-A looks in all)"),
        _ => format!("{} ({})", count(total, "cluster"), shares.join(", ")),
    }
}
