//! What `check` prints: the rows, why any would be refused, what credentials lack, and a summary.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{
    rbac::{Account, Missing, Need},
    takeover::TenantService,
};
use crate::{
    cli::{
        output::{self, BAD, GOOD},
        report::{self, RowCause},
    },
    model::{
        Reason,
        text::{plain, some_of},
    },
    survey::{
        fleet::Heading,
        forecast::{Forecast, Outcome},
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    #[serde(flatten)]
    heading: Heading,
    #[serde(flatten)]
    pub forecast: Forecast,
    /// One for each infra namespace that the cluster uses.
    pub credentials: Vec<Account>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tenant_services: Vec<TenantService>,
    /// Without `tenant-services` they are only a preview, and fail no check.
    #[serde(skip)]
    pub serves_tenant: bool,
}

impl Row {
    pub fn new(heading: Heading, forecast: Forecast) -> Self {
        Self {
            heading,
            forecast,
            credentials: Vec::new(),
            tenant_services: Vec::new(),
            serves_tenant: false,
        }
    }

    fn name(&self) -> String {
        format!("{}/{}", self.heading.namespace, self.heading.cluster)
    }

    fn worst_need(&self) -> Option<Need> {
        self.credentials.iter().flat_map(|access| &access.missing).map(|missing| missing.need).min()
    }

    fn cells(&self) -> [String; 6] {
        let credentials = match self.worst_need() {
            _ if self.credentials.is_empty() => "not checked",
            Some(Need::Required) => "insufficient",
            Some(Need::Diagnosis) => "no diagnosis",
            Some(Need::Optional) => "sufficient",
            None => "complete",
        };
        [
            self.heading.namespace.clone(),
            self.heading.cluster.clone(),
            self.heading.manager_cell(),
            credentials.into(),
            self.forecast.outcome.to_string(),
            detail(&self.forecast),
        ]
    }

    /// Its own forecast and those of its tenant's Services, each under its name.
    fn forecasts(&self) -> impl Iterator<Item = (String, &Forecast)> {
        let services = self.tenant_services.iter();
        let services =
            services.map(|own| (format!("{} {}", self.name(), own.service), &own.forecast));
        [(self.name(), &self.forecast)].into_iter().chain(services)
    }
}

fn detail(Forecast { reason, message, changes, .. }: &Forecast) -> String {
    let details = [reason.clone(), changes.join(", "), message.clone()];
    details.into_iter().find(|detail| !detail.is_empty()).unwrap_or_default()
}

#[derive(Serialize)]
pub struct CheckOutput {
    rows: Vec<Row>,
    /// What could not be read, so that rows may be missing.
    problems: Vec<String>,
}

impl CheckOutput {
    pub fn new(mut rows: Vec<Row>, problems: Vec<String>) -> Self {
        for row in &mut rows {
            // A dry run tests only one verb, and later updates and the deletion need the others.
            if row.worst_need() == Some(Need::Required) && row.forecast.outcome > Outcome::Unknown {
                let message = "The credentials lack a permission that is required.";
                row.forecast = Outcome::Refused.because(Reason::InfraForbidden.into(), message);
            }
        }
        rows.sort_by_cached_key(|row| {
            (row.forecast.outcome, row.forecast.changes.is_empty(), row.name())
        });
        Self { rows, problems }
    }

    fn failures(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.forecast.outcome <= Outcome::Unknown)
    }

    pub fn passes(&self) -> bool {
        let served = self.rows.iter().filter(|row| row.serves_tenant);
        let mut services = served.flat_map(|row| &row.tenant_services);
        services.all(|service| service.forecast.outcome > Outcome::Unknown)
            && self.failures().next().is_none()
            && self.problems.is_empty()
    }

    pub fn accesses(&self) -> BTreeSet<&Account> {
        self.rows.iter().flat_map(|row| &row.credentials).collect()
    }

    /// The warning that goes with manifests which leave some clusters out.
    pub fn unchecked_credentials(&self) -> String {
        let names: Vec<_> =
            self.failures().filter(|row| row.credentials.is_empty()).map(Row::name).collect();
        let mut problems = self.problems.clone();
        if !names.is_empty() {
            problems.push(format!(
                "The credentials of {} could not be checked. Without --rbac this command says why.",
                some_of(&names)
            ));
        }
        report::problems(&problems)
    }

    /// `namespace` is empty for all. `rbac_command` prints the manifests.
    pub fn text(&self, namespace: &str, rbac_command: &str) -> String {
        let header = ["NAMESPACE", "CLUSTER", "MANAGER", "CREDENTIALS", "OUTCOME", "DETAIL"];
        let forecasts = || self.rows.iter().flat_map(Row::forecasts);
        let refusals = forecasts().filter(|(_, forecast)| forecast.outcome <= Outcome::Unknown);
        let refusals = refusals.map(|(about, forecast)| RowCause {
            about,
            reason: &forecast.reason,
            message: &forecast.message,
        });
        let notes = forecasts().flat_map(|(about, forecast)| {
            forecast.notes.iter().map(move |note| RowCause {
                about: about.clone(),
                reason: &note.reason,
                message: &note.message,
            })
        });
        report::paragraphs([
            report::fleet_table(namespace, header, self.rows.iter().map(Row::cells)),
            self.tenant_table(namespace),
            report::causes(refusals.chain(notes)),
            self.permissions(rbac_command),
            report::problems(&self.problems),
            self.summary_line(namespace),
        ])
    }

    fn tenant_table(&self, namespace: &str) -> String {
        let mut cells = Vec::new();
        for Row { heading, tenant_services, .. } in &self.rows {
            cells.extend(tenant_services.iter().map(|TenantService { service, forecast }| {
                [
                    heading.namespace.clone(),
                    heading.cluster.clone(),
                    service.clone(),
                    forecast.outcome.to_string(),
                    detail(forecast),
                ]
            }));
        }
        let header = ["NAMESPACE", "CLUSTER", "TENANT SERVICE", "OUTCOME", "DETAIL"];
        report::fleet_table(namespace, header, cells.into_iter())
    }

    /// One table for each group of credentials that lack the same permissions.
    fn permissions(&self, rbac_command: &str) -> String {
        let mut groups: BTreeMap<&[Missing], Vec<String>> = BTreeMap::new();
        for access in self.accesses().into_iter().filter(|access| !access.missing.is_empty()) {
            let Account { source, namespace, .. } = access;
            groups.entry(&access.missing).or_default().push(format!("{source} (in {namespace})"));
        }
        if groups.is_empty() {
            return String::new();
        }
        let tables = groups.into_iter().map(|(missing, holders)| {
            let cells = missing.iter().map(|missing| {
                let resource = format!("{}.{}", missing.resource, missing.group);
                [
                    missing.need.to_string(),
                    missing.verbs.join(", "),
                    resource.trim_end_matches('.').into(),
                    match &missing.namespace {
                        _ if missing.cluster_wide => "cluster".into(),
                        namespace => format!("namespace {namespace}").trim_end().into(),
                    },
                    missing.loses.clone(),
                ]
            });
            let table =
                output::columns(["NEED", "VERBS", "RESOURCE", "SCOPE", "LOST WITHOUT IT"], cells);
            format!("The credentials of {} lack:\n{table}", plain(&some_of(&holders)))
        });
        let remedy = format!(
            "This prints the RBAC to apply; --rbac=all adds what is optional:\n  {rbac_command}\n"
        );
        report::paragraphs(tables.chain([remedy]))
    }

    fn summary_line(&self, namespace: &str) -> String {
        let shares = [
            (Outcome::Refused, "refused"),
            (Outcome::Unknown, "unknown"),
            (Outcome::Create, "to create"),
            (Outcome::Change, "to change"),
            (Outcome::TakeOver, "to take over"),
            (Outcome::Unchanged, "unchanged"),
            (Outcome::Skipped, "skipped"),
        ]
        .map(|(outcome, words)| {
            (self.rows.iter().filter(|row| row.forecast.outcome == outcome).count(), words)
        });
        let clusters = report::clusters(self.rows.len(), namespace, &shares);
        let (style, end) = if self.passes() { (GOOD, "passes") } else { (BAD, "fails") };
        format!("{clusters}. Nothing was written. {style}The check {end}.{style:#}\n")
    }
}
