//! Decides what an Ensure writes: desired + observed → action.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    ports, published,
    service::{
        ADVERTISE_HOST, APPLIED, Affinity, Applied, FamilyPolicy, MANAGED_BY, MANAGER, NAME, OWNER,
        PUBLISHED, Service, ServiceSpec, VM_BACKENDS,
    },
};
use crate::model::{
    Ensure, Error, KEY_PREFIX, Labels, Place, Reason, Result, ServiceType, TrafficPolicy,
    selector_text, text,
};

#[derive(Debug)]
pub enum Plan {
    /// Try `wished` first. If the infra cluster refuses it, `plain` asks for no particular address.
    Create {
        wished: Value,
        plain: Option<Value>,
    },
    Update {
        patch: Value,
        changed: Vec<String>,
        adopts: bool,
    },
    Keep,
}

/// The error for a Service that belongs to `owner`, or to nobody.
pub fn name_taken(place: &Place, holder: &str, remedy: &str) -> Error {
    Reason::NameTaken
        .error(format!("{place} already exists and {holder}, so it was left alone. {remedy}"))
}

pub fn plan(request: &Ensure, place: &Place, current: Option<&Service>) -> Result<Plan> {
    let Some(current) = current else { return create(request, place) };
    let adopts = !current.is_owned_by(&request.target.owner);
    if current.meta.is_deleting() && (!adopts || current.meta.annotation(OWNER).is_none()) {
        return Ok(Plan::Keep);
    }
    if adopts {
        may_adopt(request, place, current)?;
    }
    let next = render(request, current, false);
    if next.spec == current.spec
        && next.meta.annotations == current.meta.annotations
        && next.meta.labels == current.meta.labels
    {
        return Ok(Plan::Keep);
    }
    keeps_published(request, place, Some(current), &next)?;
    if let (Some(held), Some(asked)) =
        (current.spec.ip_families.first(), next.spec.ip_families.first())
        && held != asked
    {
        return Err(Reason::ImmutableField.error(format!(
            "{place} has {held} as its first address family, which Kubernetes cannot change to {asked}. Put {held} first, or delete the load balancer and make it again."
        )));
    }
    let (patch, changed) = difference(current, &next);
    Ok(Plan::Update { patch, changed, adopts })
}

/// Whether the plan is to keep `current`. Most Ensures are repeats, so the answer is remembered.
pub fn is_satisfied(request: &Ensure, place: &Place, current: &Service) -> bool {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let hash = HASHER.hash_one(request);
    if current.satisfies.get() == Some(&hash) {
        return true;
    }
    let keeps = matches!(plan(request, place, Some(current)), Ok(Plan::Keep));
    if keeps {
        current.satisfies.get_or_init(|| hash);
    }
    keeps
}

/// The patch that gives up ownership and leaves the rest.
pub fn release(current: &Service) -> Value {
    let mut next = current.clone();
    next.meta.labels.remove(MANAGED_BY);
    next.meta.annotations.retain(|key, _| !key.starts_with(KEY_PREFIX));
    difference(current, &next).0
}

fn may_adopt(request: &Ensure, place: &Place, current: &Service) -> Result<()> {
    const ELSEWHERE: &str = "Use another name or another infra namespace";
    match (current.meta.annotation(OWNER), &request.adopt) {
        (Some(owner), _) => Err(name_taken(place, &format!("belongs to {}", text::relay(owner)), &format!("{ELSEWHERE}."))),
        (None, None) => Err(name_taken(place, "was not made by infralb", &format!("{ELSEWHERE}, or adopt it."))),
        (None, Some(wanted)) if !current.is_adoptable(wanted) => {
            let expected = [("selector", &wanted.selector), ("labels", &wanted.labels)].into_iter().filter(|(_, map)| !map.is_empty());
            let expected: Vec<_> = expected.map(|(what, map)| format!("the {what} {}", selector_text(map))).collect();
            let holder = format!("does not have {}, as the one to take over would", expected.join(" and "));
            Err(name_taken(place, &holder, &format!("{ELSEWHERE}, or correct the Service if it is the right one.")))
        }
        (None, Some(_)) => match (current.spec.service_type, request.spec.service_type) {
            (held, asked) if held == ServiceType::ExternalName || asked.is_some_and(|asked| asked != held) => {
                Err(Reason::WouldDisrupt.error(format!(
                    "{place} has type {held}, and adopting it would change that to {}. Ask for type {held}; it can be changed after the take-over.",
                    asked.unwrap_or(ServiceType::LoadBalancer)
                )))
            }
            _ => Ok(()),
        },
    }
}

fn keeps_published(
    request: &Ensure,
    place: &Place,
    before: Option<&Service>,
    after: &Service,
) -> Result<()> {
    let Some(address) = &request.published else { return Ok(()) };
    published::disruption(before, after, address).map_or(Ok(()), |why| {
        Err(Reason::WouldDisrupt.error(format!(
            "{place} was not changed, because it would stop answering on the published address {}: {why}. Undo that edit.",
            address.endpoint
        )))
    })
}

fn create(request: &Ensure, place: &Place) -> Result<Plan> {
    let plain = render(request, &Service::default(), true);
    let mut wished = plain.clone();
    if let Some(address) = &request.published {
        published::ask_again(&mut wished, address);
    }
    if wished.spec.service_type != ServiceType::ClusterIP {
        for (port, asked) in wished.spec.ports.iter_mut().zip(&request.spec.ports) {
            port.node_port = port.node_port.or(asked.preferred_node);
        }
    }
    keeps_published(request, place, None, &wished)?;
    let manifest = |service: &Service| {
        let metadata = json!({"name": place.service, "labels": service.meta.labels, "annotations": service.meta.annotations});
        let mut manifest = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service.spec});
        manifest["spec"]["clusterIP"] = json!(service.spec.cluster_ips.first());
        manifest
    };
    Ok(Plan::Create {
        wished: manifest(&wished),
        plain: (plain.spec != wished.spec).then(|| manifest(&plain)),
    })
}

/// `current` as the request would have it.
fn render(request: &Ensure, current: &Service, creating: bool) -> Service {
    let (spec, before) = (&request.spec, current.applied());
    let mut next = Service { spec: current.spec.clone(), ..Service::default() };
    let mut applied = Applied::default();
    (next.meta.labels, applied.labels) =
        merge_keys(&current.meta.labels, &before.labels, &spec.labels);
    (next.meta.annotations, applied.annotations) =
        merge_keys(&current.meta.annotations, &before.annotations, &spec.annotations);
    (next.spec.ports, applied.ports) =
        ports::merge(&spec.ports, &current.spec.ports, &before.ports);
    applied.labels.retain(|key| key != MANAGED_BY);

    // The address that a remade Service asked for stays asked for while it is the published one.
    let pinned = published::ingress_to_pin(&next, request.published.as_ref()).filter(|endpoint| {
        creating
            || (before.fields.contains("loadBalancerIP")
                && current.spec.load_balancer_ip.as_ref().is_some_and(|ip| endpoint.has_host(ip)))
    });
    let ip = spec
        .load_balancer_ip
        .map(|ip| ip.to_string())
        .or(pinned.map(|endpoint| endpoint.host.clone()));

    // A field is written if the spec mentions it, and reset if only an earlier spec did.
    let mut writes = |field: &str, mentioned: bool| {
        if mentioned {
            applied.fields.insert(field.to_owned());
        }
        mentioned || before.fields.contains(field)
    };
    let to = &mut next.spec;
    if writes("type", creating || spec.service_type.is_some() || before.fields.contains("type")) {
        to.service_type = spec.service_type.unwrap_or(ServiceType::LoadBalancer);
    }
    if writes("selector", !spec.selector.is_empty() || spec.vm_backends.is_some()) {
        to.selector.clone_from(&spec.selector);
    }
    if writes("loadBalancerClass", spec.class.is_some()) {
        to.load_balancer_class.clone_from(&spec.class);
    }
    if writes("loadBalancerIP", ip.is_some()) {
        to.load_balancer_ip = ip;
    }
    if writes("loadBalancerSourceRanges", !spec.source_ranges.is_empty()) {
        to.load_balancer_source_ranges =
            spec.source_ranges.iter().map(|range| range.trunc().to_string()).collect();
    }
    if writes("externalTrafficPolicy", spec.traffic_policy.is_some()) {
        to.external_traffic_policy = spec.traffic_policy.or(Some(TrafficPolicy::Cluster));
    }
    if writes("sessionAffinity", spec.client_ip_affinity) {
        to.session_affinity =
            Some(if spec.client_ip_affinity { Affinity::ClientIP } else { Affinity::None });
    }
    if writes("ipFamilies", !spec.ip_families.is_empty()) {
        set_families(to, &spec.ip_families);
    }
    if to.service_type == ServiceType::ClusterIP
        && (creating || current.spec.service_type != ServiceType::ClusterIP)
    {
        to.external_traffic_policy = None;
        to.ports.iter_mut().for_each(|port| port.node_port = None);
    }

    next.meta.labels.insert(MANAGED_BY.into(), MANAGER.into());
    for (key, value) in [
        (OWNER, Some(request.target.owner.to_string())),
        (NAME, Some(request.target.name.clone())),
        (APPLIED, Some(stored(&applied))),
        (PUBLISHED, request.published.as_ref().map(stored)),
        (ADVERTISE_HOST, spec.advertise_host.clone()),
        (VM_BACKENDS, spec.vm_backends.as_ref().map(stored)),
    ] {
        match value {
            Some(value) => next.meta.annotations.insert(key.into(), value),
            None => next.meta.annotations.remove(key),
        };
    }
    next
}

fn stored(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("stored values have only string keys")
}

/// With no families named, the primary one stays, because it cannot change.
fn set_families(spec: &mut ServiceSpec, families: &[crate::model::IpFamily]) {
    if families.is_empty() {
        spec.ip_families.truncate(1);
    } else {
        spec.ip_families = families.to_vec();
    }
    spec.cluster_ips.truncate(spec.ip_families.len());
    spec.ip_family_policy = Some(if families.len() > 1 {
        FamilyPolicy::RequireDualStack
    } else {
        FamilyPolicy::SingleStack
    });
}

fn merge_keys(current: &Labels, ours: &[String], wanted: &Labels) -> (Labels, Vec<String>) {
    let others = current.iter().filter(|(key, _)| !ours.contains(key));
    let merged = others.chain(wanted).map(|(key, value)| (key.clone(), value.clone())).collect();
    (merged, wanted.keys().cloned().collect())
}

/// The merge patch from `before` to `after`, and the paths that it changes.
fn difference(before: &Service, after: &Service) -> (Value, Vec<String>) {
    let labels = merge_patch(&json!(before.meta.labels), &json!(after.meta.labels));
    let annotations = merge_patch(&json!(before.meta.annotations), &json!(after.meta.annotations));
    let spec = merge_patch(&json!(before.spec), &json!(after.spec));
    let changed = (labels.keys().map(|key| format!("metadata.labels[{key}]")))
        .chain(
            annotations
                .keys()
                .filter(|key| *key != APPLIED)
                .map(|key| format!("metadata.annotations[{key}]")),
        )
        .chain(spec.keys().map(|key| format!("spec.{key}")))
        .collect();
    (json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}), changed)
}

fn merge_patch(before: &Value, after: &Value) -> Map<String, Value> {
    let keys = [before, after].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    keys.filter(|key| before[key] != after[key])
        .map(|key| match (&before[key], &after[key]) {
            (old @ Value::Object(_), new @ Value::Object(_)) => {
                (key.clone(), merge_patch(old, new).into())
            }
            (_, new) => (key.clone(), new.clone()),
        })
        .collect()
}

#[cfg(test)]
mod tests;
