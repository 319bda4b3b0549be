//! Matches the Services to the objects: one row for each control plane, tenant Service and orphan.

use std::collections::{HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    coverage::Coverage,
    fleet::{Heading, Manager, Member},
    listing::Survey,
    plan::Secret,
    tenant_verdict,
    tenants::{Contents, Reading},
    verdict::{self, State, Verdict},
};
use crate::{
    api::v1,
    capi::{
        CLUSTER_NAME, FINALIZER, TENANT_OWNER,
        options::{TENANT_SERVICES, is_on},
        orphans,
    },
    tenant::{UPSTREAM_FINALIZER, infra_name},
};

/// In the place of a Service's name, for the row about a whole tenant.
pub const WHOLE_TENANT: &str = "*";
/// Before a name, for the row about a Node. No namespace is spelt so.
pub const NODE: &str = "Node/";

const TENANT_NAMESPACE: &str = "cluster.x-k8s.io/tenant-service-namespace";
const TENANT_NAME: &str = "cluster.x-k8s.io/tenant-service-name";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    #[serde(flatten)]
    pub heading: Heading,
    /// `NAMESPACE/NAME` in the tenant cluster, `Node/NAME` or [`WHOLE_TENANT`]. `None` for a control plane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant_service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
    /// `NAMESPACE/NAME` on the infra cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// Its names for web traffic behind a gateway.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hostnames: Vec<String>,
    needs_attention: bool,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The command that removes an orphan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<String>,
}

impl Row {
    fn new(
        heading: Heading,
        secret: Option<&v1::SecretRef>,
        balancer: Option<&v1::LoadBalancer>,
        verdict: Verdict,
    ) -> Self {
        let endpoint = balancer.and_then(|balancer| balancer.endpoint.as_ref()?.to_model());
        Self {
            heading,
            tenant_service: balancer.and_then(tenant_service),
            secret: secret.map(|secret| format!("{}/{}", secret.namespace, secret.name)),
            service: balancer.map(v1::LoadBalancer::service_text),
            endpoint: endpoint.map(|endpoint| endpoint.to_string()),
            hostnames: balancer.map(|found| found.gateway_hostnames.clone()).unwrap_or_default(),
            needs_attention: verdict.state.needs_attention(),
            verdict,
            remove: None,
        }
    }
}

/// The name in the tenant cluster, for a load balancer that is a tenant's.
fn tenant_service(balancer: &v1::LoadBalancer) -> Option<String> {
    let label = |key| balancer.cluster_labels.get(key);
    match (label(TENANT_NAMESPACE), label(TENANT_NAME), balancer.owner()) {
        (Some(namespace), Some(name), _) => Some(format!("{namespace}/{name}")),
        (.., Some(owner)) if owner.kind == TENANT_OWNER => Some(balancer.service_name.clone()),
        _ => None,
    }
}

/// Each Service that has an owner here, once, although several sets of credentials may show it. A Secret
/// in the owner's own namespace is preferred, since any server lets the owner use that.
fn owned(survey: &Survey) -> impl Iterator<Item = (&v1::Owner, &Secret, &v1::LoadBalancer)> {
    let mut found = HashMap::new();
    for listing in &survey.listings {
        for (place, balancer) in &listing.services {
            let Some(owner) = balancer.owner().filter(|_| !balancer.managed_elsewhere) else {
                continue;
            };
            let entry = (owner, &listing.secret, balancer);
            let kept = found.entry((owner, place)).or_insert(entry);
            if listing.secret.as_ref().is_some_and(|secret| secret.namespace == owner.namespace) {
                *kept = entry;
            }
        }
    }
    found.into_values()
}

/// The InfraCluster behind `owner`, as an owner. Maps a tenant's owner to its KubevirtCluster.
fn object_of(owner: &v1::Owner) -> Option<v1::Owner> {
    Some(v1::Owner { kind: orphans::adapter_of(owner)?.kind.name.into(), ..owner.clone() })
}

/// The owners that are none of `members`.
pub fn suspects<'a>(members: &[Member], survey: &'a Survey) -> Vec<&'a v1::Owner> {
    let known: HashSet<_> = members.iter().map(|member| member.subject.owner()).collect();
    let owners = owned(survey).map(|(owner, ..)| owner);
    owners.filter(|owner| object_of(owner).is_some_and(|object| !known.contains(&object))).collect()
}

pub fn of_members(members: &[Member], survey: &Survey, now: Timestamp) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut by_place: HashMap<_, Vec<_>> = HashMap::new();
    for (member, seen) in members.iter().zip(&survey.control_planes) {
        let balancer = seen.as_ref().and_then(|seen| seen.as_ref().ok());
        let verdict = verdict::of_control_plane(*member, seen.as_ref(), now);
        let mut row = Row::new(member.heading(), member.secret().as_ref(), balancer, verdict);
        row.tenant_service = None;
        // Clients use the object's endpoint, whatever the Service has now.
        if let Some(endpoint) = member.subject.object.endpoint() {
            row.endpoint = Some(endpoint.to_string());
        }
        rows.push(row);
        if let (Some(balancer), Some(cluster)) = (balancer, member.subject.cluster_name()) {
            by_place.entry((balancer.namespace(), cluster)).or_default().push((member, balancer));
        }
    }
    // cloud-provider-kubevirt's Services have no owner. They are matched by their cluster name
    // label, and by being in the namespace of that cluster's control plane Service.
    let mut added = HashSet::new();
    for listing in &survey.listings {
        let is_beside = |control_plane: &v1::LoadBalancer| {
            let place = (control_plane.namespace().into(), control_plane.service_name.clone());
            listing
                .services
                .get(&place)
                .is_some_and(|listed| listed.addresses == control_plane.addresses)
        };
        for (place, balancer) in &listing.services {
            if balancer.owner().is_none()
                && tenant_service(balancer).is_some()
                && let Some(cluster) = balancer.cluster_labels.get(CLUSTER_NAME)
                && let Some(namesakes) = by_place.get(&(balancer.namespace(), cluster.as_str()))
                && let Some((member, _)) = namesakes.iter().find(|(_, found)| is_beside(found))
                && added.insert(place)
            {
                let heading = Heading { manager: Manager::Upstream, ..member.heading() };
                let verdict = tenant_verdict::of_balancer(balancer);
                rows.push(Row::new(heading, member.secret().as_ref(), Some(balancer), verdict));
            }
        }
    }
    rows
}

/// A row for each tenant load balancer of `members`, each tenant Service that lacks one, and each
/// Node that waits to be initialized.
pub fn of_tenants(
    members: &[Member],
    survey: &Survey,
    readings: Vec<Option<Reading>>,
    coverage: &Coverage,
    now: Timestamp,
) -> Vec<Row> {
    let mut by_owner: HashMap<_, HashMap<_, _>> = HashMap::new();
    for (owner, secret, balancer) in owned(survey).filter(|(owner, ..)| owner.kind == TENANT_OWNER)
    {
        let place = (balancer.service_name.clone(), balancer.namespace());
        by_owner.entry(object_of(owner)).or_default().insert(place, (secret.as_ref(), balancer));
    }
    let incomplete: HashSet<_> = survey
        .listings
        .iter()
        .filter(|listing| !listing.is_complete())
        .map(|listing| &listing.secret)
        .collect();
    let mut rows = Vec::new();
    for (member, reading) in members.iter().zip(readings) {
        let mut balancers = by_owner.remove(&Some(member.subject.owner())).unwrap_or_default();
        let mut add = |name: Option<String>,
                       found: Option<(Option<&v1::SecretRef>, &v1::LoadBalancer)>,
                       verdict: Verdict| {
            let manager =
                if verdict.state == State::Unchecked { Manager::None } else { Manager::Infralb };
            let (secret, balancer) = found.unzip();
            let row = Row::new(
                Heading { manager, ..member.heading() },
                secret.flatten(),
                balancer,
                verdict,
            );
            rows.push(Row { tenant_service: name.or(row.tenant_service), ..row });
        };
        let is_reachable = matches!(reading, Some(Ok(_)));
        let (Contents { services, nodes }, unread) = match reading.transpose() {
            Ok(contents) => (contents.unwrap_or_default(), None),
            Err(verdict) => (Contents::default(), Some(verdict)),
        };
        if let Some(verdict) =
            tenant_verdict::of_options(*member, is_reachable, coverage, now).or(unread)
        {
            add(Some(WHOLE_TENANT.into()), None, verdict);
        }
        for node in &nodes {
            if let Some(verdict) = tenant_verdict::of_node(node, now) {
                add(Some(format!("{NODE}{}", node.meta.name)), None, verdict);
            }
        }
        let place = member.tenants();
        let is_searched = place.as_ref().is_none_or(|(_, secret)| !incomplete.contains(secret));
        let namespace = place.as_ref().map_or("", |(place, _)| &place.namespace);
        let is_open = is_on(&member.subject.object.meta, TENANT_SERVICES);
        for service in services.iter().flatten() {
            let name = infra_name(service);
            let found = balancers
                .extract_if(|place, _| place.0 == name && place.1 == namespace)
                .next()
                .map(|(_, found)| found);
            // Other Services are served by cloud-provider-kubevirt, or not at all.
            let is_due = is_open
                && service.wants_load_balancer()
                && !service.meta.has_finalizer(UPSTREAM_FINALIZER);
            if is_due || found.is_some() || service.meta.has_finalizer(FINALIZER) {
                let verdict = tenant_verdict::of_service(
                    service,
                    found.map(|(_, balancer)| balancer),
                    is_searched,
                    now,
                );
                add(Some(service.meta.key().to_string()), found, verdict);
            }
        }
        for found @ (_, balancer) in balancers.into_values() {
            let verdict_of = if services.is_some() {
                tenant_verdict::of_leftover
            } else {
                tenant_verdict::of_balancer
            };
            add(None, Some(found), verdict_of(balancer));
        }
    }
    rows
}

/// `command` builds the shell command that removes an orphan, from its arguments.
pub fn of_orphans(
    survey: &Survey,
    gone: &HashSet<&v1::Owner>,
    command: impl Fn(&[&str]) -> String,
) -> Vec<Row> {
    let mut rows = Vec::new();
    for (owner, secret, balancer) in owned(survey).filter(|(owner, ..)| gone.contains(owner)) {
        let Some(v1::Owner { kind, namespace, name }) = object_of(owner) else { continue };
        let message = format!(
            "Service {} belongs to the {kind} {namespace}/{name}, which does not exist.",
            balancer.service_text()
        );
        let cluster = balancer.cluster_labels.get(CLUSTER_NAME).unwrap_or(&name).clone();
        let heading = Heading { namespace, cluster, kind, name, ..Heading::default() };
        let verdict = State::Orphan.because("OWNER_GONE", message);
        let mut row = Row::new(heading, secret.as_ref(), Some(balancer), verdict);

        let flag = format!("{}/{}", owner.kind, owner.name);
        let mut words = vec!["prune", "--owner", &flag, "-n", &owner.namespace];
        if let Some(secret) = &row.secret {
            words.extend(["--secret", secret]);
        }
        words.extend(["--infra-namespace", balancer.namespace()]);
        row.remove = Some(command(&words));
        rows.push(row);
    }
    rows
}
