//! What `status` prints: the rows, the causes of those that need attention, and a summary.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use crate::{
    cli::{
        output::{BAD, GOOD},
        report::{self, RowCause, count},
    },
    model::text::plain,
    survey::{
        fleet::Manager,
        rows::{NODE, Row, WHOLE_TENANT},
        verdict::State,
    },
};

#[derive(Serialize)]
pub struct StatusOutput {
    rows: Vec<Row>,
    /// What could not be read, so that rows may be missing.
    problems: Vec<String>,
    /// What was not checked. It does not affect the exit code.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unchecked: Vec<String>,
    summary: Summary,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    clusters: usize,
    managed_by_infralb: usize,
    managed_by_upstream: usize,
    managed_by_others: usize,
    not_taken_over: usize,
    paused: usize,
    tenant_services: usize,
    orphans: usize,
    need_attention: usize,
}

impl StatusOutput {
    pub fn new(mut rows: Vec<Row>, problems: Vec<String>, unchecked: Vec<String>) -> Self {
        rows.sort_by_cached_key(|row| {
            let name = (row.heading.namespace.clone(), row.heading.cluster.clone());
            // Among equals a control plane comes first, since a whole cluster depends on it.
            (row.verdict.state, row.tenant_service.is_some(), name, row.tenant_service.clone())
        });
        let mut summary = Summary::default();
        for row in &rows {
            summary.need_attention += usize::from(row.verdict.state.needs_attention());
            if row.verdict.state == State::Orphan {
                summary.orphans += 1;
            } else if let Some(name) = &row.tenant_service {
                summary.tenant_services +=
                    usize::from(name != WHOLE_TENANT && !name.starts_with(NODE));
            } else {
                summary.clusters += 1;
                summary.paused += usize::from(row.heading.paused);
                match row.heading.manager {
                    Manager::Infralb => summary.managed_by_infralb += 1,
                    Manager::Upstream => summary.managed_by_upstream += 1,
                    Manager::Other(_) => summary.managed_by_others += 1,
                    Manager::None => summary.not_taken_over += 1,
                }
            }
        }
        Self { rows, problems, unchecked, summary }
    }

    pub fn needs_attention(&self) -> bool {
        self.summary.need_attention > 0 || !self.problems.is_empty()
    }

    /// `namespace` is empty for all.
    pub fn text(&self, namespace: &str, now: Timestamp) -> String {
        let header = [
            "NAMESPACE",
            "CLUSTER",
            "LOAD BALANCER",
            "MANAGER",
            "STATE",
            "ENDPOINT",
            "SINCE",
            "CAUSE",
        ];
        let cells = self.rows.iter().map(|row| {
            [
                row.heading.namespace.clone(),
                row.heading.cluster.clone(),
                balancer_cell(row).into(),
                row.heading.manager_cell(),
                row.verdict.state.to_string(),
                endpoint_cell(row),
                row.verdict.since.map_or("-".into(), |since| age(since, now)),
                row.verdict.reason.clone(),
            ]
        });
        let causes = self.rows.iter().filter(|row| row.verdict.state < State::Orphan).map(|row| {
            let cluster = format!("{}/{}", row.heading.namespace, row.heading.cluster);
            let tenant =
                row.tenant_service.as_ref().map(|_| format!("{} in {cluster}", balancer_cell(row)));
            RowCause {
                about: tenant.unwrap_or(cluster),
                reason: &row.verdict.reason,
                message: &row.verdict.message,
            }
        });
        report::paragraphs([
            report::fleet_table(namespace, header, cells),
            report::causes(causes),
            self.removals(),
            report::problems(&self.problems),
            self.unchecked
                .iter()
                .map(|what| ["Not checked: ", &plain(what), "\n"].concat())
                .collect(),
            self.summary_line(namespace),
        ])
    }

    fn removals(&self) -> String {
        let commands: BTreeSet<_> =
            self.rows.iter().filter_map(|row| row.remove.as_deref()).collect();
        if commands.is_empty() {
            return String::new();
        }
        format!(
            "{BAD}OWNER_GONE{BAD:#}: An orphan's cluster is not in this management cluster. Unless it is being moved or restored, remove its load balancers:\n  {}\n",
            Vec::from_iter(commands).join("\n  ")
        )
    }

    fn summary_line(&self, namespace: &str) -> String {
        let summary = &self.summary;
        let shares = [
            (summary.managed_by_infralb, "with infralb"),
            (summary.managed_by_upstream, "with upstream"),
            (summary.managed_by_others, "with another manager"),
            (summary.not_taken_over, "not taken over"),
            (summary.paused, "paused"),
        ];
        let mut parts = vec![report::clusters(summary.clusters, namespace, &shares)];
        if summary.tenant_services > 0 {
            parts.push(count(summary.tenant_services, "tenant load balancer"));
        }
        if summary.orphans > 0 {
            parts.push(count(summary.orphans, "orphan"));
        }
        let end = match summary.need_attention {
            0 if !self.problems.is_empty() => format!("{BAD}The list is incomplete.{BAD:#}"),
            0 if self.unchecked.is_empty() => format!("{GOOD}Nothing needs attention.{GOOD:#}"),
            0 => "All that was checked is in order.".into(),
            1 => format!("{BAD}1 needs attention.{BAD:#}"),
            many => format!("{BAD}{many} need attention.{BAD:#}"),
        };
        format!("{}. {end}\n", parts.join("; "))
    }
}

fn endpoint_cell(row: &Row) -> String {
    match (&row.endpoint, &row.hostnames[..]) {
        (None, _) => "<none>".into(),
        (Some(endpoint), []) => endpoint.clone(),
        (_, [name]) => name.clone(),
        (_, [name, more @ ..]) => format!("{name} +{}", more.len()),
    }
}

fn balancer_cell(row: &Row) -> &str {
    match row.tenant_service.as_deref() {
        None => "control plane",
        Some(WHOLE_TENANT) => "tenant Services",
        Some(name) => name,
    }
}

/// In one unit, as kubectl shows an age.
fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
