//! Matches the Services to the objects: one row for each control plane, tenant Service and orphan.

use std::collections::{HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    plan::Secret,
    survey::Survey,
    verdict::{self, State, Verdict},
};
use crate::{
    api::v1,
    capi::{CLUSTER_NAME, TENANT_OWNER, orphans},
    cli::{
        connection::Invocation,
        fleet::{Heading, Manager, Member},
        output,
    },
};

const TENANT_NAMESPACE: &str = "cluster.x-k8s.io/tenant-service-namespace";
const TENANT_NAME: &str = "cluster.x-k8s.io/tenant-service-name";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    #[serde(flatten)]
    pub heading: Heading,
    /// `NAMESPACE/NAME` in the tenant cluster. `None` for a control plane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant_service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
    /// `NAMESPACE/NAME` on the infra cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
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
            service: balancer.map(output::service),
            endpoint: endpoint.map(|endpoint| endpoint.to_string()),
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

/// Each Service that has an owner, once, although several sets of credentials may show it. A Secret
/// in the owner's own namespace is preferred, since any server lets the owner use that.
fn owned(survey: &Survey) -> impl Iterator<Item = (&v1::Owner, &Secret, &v1::LoadBalancer)> {
    let mut found = HashMap::new();
    for listing in &survey.listings {
        for (place, balancer) in &listing.services {
            let Some(owner) = balancer.owner() else { continue };
            let entry = (owner, &listing.secret, balancer);
            let kept = found.entry((owner, place)).or_insert(entry);
            if listing.secret.as_ref().is_some_and(|secret| secret.namespace == owner.namespace) {
                *kept = entry;
            }
        }
    }
    found.into_values()
}

/// The InfraCluster that `owner` stands for, as it would own its control plane's load balancer.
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
    let mut by_owner = HashMap::new();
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
        by_owner.insert(member.subject.owner(), member);
        if let (Some(balancer), Some(cluster)) = (balancer, member.subject.cluster_name()) {
            by_place.entry((balancer.namespace(), cluster)).or_default().push((member, balancer));
        }
    }
    let mut add = |member: &Member, manager, secret: &Secret, balancer| {
        let heading = Heading { manager, ..member.heading() };
        let verdict = verdict::of_tenant_service(balancer);
        rows.push(Row::new(heading, secret.as_ref(), Some(balancer), verdict));
    };
    for (owner, secret, balancer) in owned(survey).filter(|(owner, ..)| owner.kind == TENANT_OWNER)
    {
        if let Some(member) = object_of(owner).and_then(|object| by_owner.get(&object)) {
            add(member, Manager::Infralb, secret, balancer);
        }
    }
    // cloud-provider-kubevirt's have no owner. They have the Cluster's name, and stand beside its
    // control plane's Service.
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
                add(member, Manager::Upstream, &member.secret(), balancer);
            }
        }
    }
    rows
}

pub fn of_orphans(
    survey: &Survey,
    gone: &HashSet<&v1::Owner>,
    invocation: &Invocation,
    is_local: bool,
) -> Vec<Row> {
    let mut rows = Vec::new();
    for (owner, secret, balancer) in owned(survey).filter(|(owner, ..)| gone.contains(owner)) {
        let Some(v1::Owner { kind, namespace, name }) = object_of(owner) else { continue };
        let message = format!(
            "Service {} belongs to the {kind} {namespace}/{name}, which does not exist.",
            output::service(balancer)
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
        words.extend(is_local.then_some("--local"));
        row.remove = Some(invocation.command(&words));
        rows.push(row);
    }
    rows
}
