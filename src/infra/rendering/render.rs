//! Builds the desired Service from a request, and the merge patch to reach it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::ports;
use crate::{
    infra::{
        address::{
            guard::has_both_families,
            selection::{self, Allocator},
        },
        objects::service::{
            ADVERTISE_HOST, APPLIED, AWAITS_ADDRESS, Affinity, AffinityConfig, Applied,
            BEHIND_NAME, ClientIpConfig, GATEWAY, LAST_EDIT, MANAGED_BY, MANAGER, MetaKey, NAME,
            OWNER, PUBLISHED, RECOVERY, RELEASED, RETIRING_SLICES, REVISION, Service, UNDONE,
            VM_BACKENDS,
        },
        ownership::management::MANAGEMENT,
    },
    k8s::Meta,
    model::{
        DEFAULT_AFFINITY_SECONDS, Ensure, IpFamily, IpFamilyPolicy, KEY_PREFIX, Labels,
        ServiceType, Spec, TrafficPolicy, same_host,
    },
};

/// The labels and annotations that infralb is to set: the caller's, and the policy's over them.
#[derive(Clone)]
pub struct Keys {
    pub labels: Labels,
    pub annotations: Labels,
    /// Those that are there because of the policy.
    pub policy: BTreeSet<MetaKey>,
}

impl Keys {
    pub fn of_caller(spec: &Spec) -> Self {
        Self {
            labels: spec.labels.clone(),
            annotations: spec.annotations.clone(),
            policy: BTreeSet::new(),
        }
    }

    pub fn set(&mut self, key: &MetaKey, value: Option<&String>) {
        key.set(&mut self.labels, &mut self.annotations, value);
    }
}

/// `current` is `None` for a new Service. `kept` are the ingress hosts that must stay.
pub fn render(request: &Ensure, keys: &Keys, current: Option<&Service>, kept: &[&str]) -> Service {
    let empty = Service::default();
    let is_new = current.is_none();
    let current = current.unwrap_or(&empty);
    let spec = &request.spec;
    let before = current.applied();
    let mut next = current.clone();
    let mut applied = Applied { policy: keys.policy.clone(), ..Applied::default() };
    applied.labels = merge_keys(&mut next.meta.labels, &before.labels, &keys.labels);
    applied.labels.retain(|key| key != MANAGED_BY);
    applied.annotations =
        merge_keys(&mut next.meta.annotations, &before.annotations, &keys.annotations);
    (next.spec.ports, applied.ports) =
        ports::merge(&spec.ports, &current.spec.ports, &before.ports);

    // A field is written if the spec mentions it, and reset if only an earlier spec did.
    let mut writes = |field: &str, mentioned: bool| {
        if mentioned {
            applied.fields.insert(field.to_owned());
        }
        mentioned || before.fields.contains(field)
    };
    if writes("ipFamilies", !spec.ip_families.is_empty() || spec.ip_family_policy.is_some()) {
        set_families(&mut next, spec, current);
    }
    let ip = match spec.load_balancer_ip {
        Some(ip) => Some(ip.to_string()),
        None => kept_ip(current, &before, &next, kept),
    };
    let to = &mut next.spec;
    if writes("loadBalancerIP", ip.is_some()) {
        to.load_balancer_ip = ip;
    }
    if writes("type", is_new || spec.service_type.is_some() || before.fields.contains("type")) {
        to.service_type = spec.service_type.unwrap_or(ServiceType::LoadBalancer);
    }
    if writes("selector", !spec.selector.is_empty() || spec.vm_backends.is_some()) {
        to.selector.clone_from(&spec.selector);
    }
    let is_balancer = to.service_type == ServiceType::LoadBalancer;
    // `loadBalancerClass` is immutable, so the policy sets it only when the Service becomes a load
    // balancer, and it stays if the rule is removed.
    if is_balancer && current.spec.service_type == ServiceType::LoadBalancer {
        applied.policy_class = before.policy_class;
    } else if is_balancer && request.imposed.class.is_some() {
        applied.policy_class = true;
        to.load_balancer_class.clone_from(&request.imposed.class);
    }
    if !applied.policy_class && writes("loadBalancerClass", spec.class.is_some()) {
        to.load_balancer_class.clone_from(&spec.class);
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
    if writes("sessionAffinityConfig", spec.client_ip_affinity_seconds.is_some()) {
        let timeout_seconds = spec.client_ip_affinity_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        to.session_affinity_config =
            Some(AffinityConfig { client_ip: ClientIpConfig { timeout_seconds } });
    }
    if to.session_affinity != Some(Affinity::ClientIP) {
        to.session_affinity_config = None;
    }
    if writes("appProtocol", spec.ports.iter().any(|port| port.app_protocol.is_some())) {
        for (port, wanted) in to.ports.iter_mut().zip(&spec.ports) {
            port.app_protocol.clone_from(&wanted.app_protocol);
        }
    }
    // Node ports that exist stay, as in Kubernetes: a load balancer may be sending to them.
    let allocates =
        if is_balancer { request.imposed.node_ports.or(spec.allocate_node_ports) } else { None };
    if writes("allocateLoadBalancerNodePorts", allocates.is_some()) {
        to.allocate_load_balancer_node_ports = allocates.or(Some(true));
    }
    if !is_balancer {
        to.allocate_load_balancer_node_ports = None;
    }
    if to.service_type == ServiceType::ClusterIP
        && (is_new || current.spec.service_type != ServiceType::ClusterIP)
    {
        to.external_traffic_policy = None;
        to.ports.iter_mut().for_each(|port| port.node_port = None);
    }

    mark(&mut next.meta, request, spec.vm_backends.is_none() && current.has_own_slices());
    next.store(APPLIED, Some(&applied));
    if !request.defers_record {
        next.store(PUBLISHED, request.published.as_ref());
    }
    next.store(BEHIND_NAME, request.behind_name.as_ref().filter(|_| is_balancer));
    next.store(GATEWAY, request.binding.as_ref());
    next.store(VM_BACKENDS, spec.vm_backends.as_ref());
    next
}

/// Restores on a recreated Service what other writers had set, unless the request or policy sets it.
pub fn inherit(service: &mut Service, inherited: &Spec) {
    let Service { meta, spec, .. } = service;
    for (map, others) in
        [(&mut meta.labels, &inherited.labels), (&mut meta.annotations, &inherited.annotations)]
    {
        let own = std::mem::replace(map, others.clone());
        map.extend(own);
    }
    if spec.service_type != ServiceType::ClusterIP {
        spec.external_traffic_policy = spec.external_traffic_policy.or(inherited.traffic_policy);
    }
    if spec.service_type == ServiceType::LoadBalancer {
        spec.load_balancer_class = spec.load_balancer_class.take().or(inherited.class.clone());
        if spec.load_balancer_source_ranges.is_empty() {
            spec.load_balancer_source_ranges =
                inherited.source_ranges.iter().map(ToString::to_string).collect();
        }
    }
}

/// The paths of fields that other writers set on `service` and that can affect its address or traffic.
pub fn unmanaged_fields(request: &Ensure, service: &Service) -> Vec<String> {
    let is_ours = |key: &String| {
        key.starts_with(KEY_PREFIX)
            || request.spec.annotations.contains_key(key)
            || request.imposed.annotations.contains_key(key)
    };
    let others = service.meta.annotations.keys().filter(|key| !is_ours(key));
    let mut paths: Vec<_> = others.map(|key| format!("metadata.annotations[{key}]")).collect();
    if !service.spec.external_ips.is_empty() {
        paths.push("spec.externalIPs".into());
    }
    if service.spec.load_balancer_ip.is_some()
        && !service.applied().fields.contains("loadBalancerIP")
    {
        paths.push("spec.loadBalancerIP".into());
    }
    paths
}

/// Sets infralb's label and its plain-text annotations.
fn mark(meta: &mut Meta, request: &Ensure, retiring_slices: bool) {
    meta.labels.insert(MANAGED_BY.into(), MANAGER.into());
    for (key, value) in [
        (OWNER, Some(request.target.owner.to_string())),
        (NAME, Some(request.target.name.clone())),
        (ADVERTISE_HOST, request.spec.advertise_host.clone()),
        (RETIRING_SLICES, retiring_slices.then(|| "true".into())),
        (RECOVERY, None),
    ]
    .into_iter()
    .chain(request.marks.iter().cloned())
    {
        match value {
            Some(value) => meta.annotations.insert(key.into(), value),
            None => meta.annotations.remove(key),
        };
    }
}

/// The `loadBalancerIP` needed to keep an address, when the spec sets none.
fn kept_ip(current: &Service, before: &Applied, next: &Service, kept: &[&str]) -> Option<String> {
    if selection::address_request(next).is_some() {
        return None;
    }
    let asked = current.spec.load_balancer_ip.as_ref();
    if let Some(ip) = asked.filter(|ip| kept.iter().any(|host| same_host(host, ip))) {
        // Some clouds release an address that is no longer asked for. MetalLB and Cilium keep it,
        // and add a second family only without the request.
        let gains_family = next.spec.is_dual_stack() && !current.spec.is_dual_stack();
        let stays = before.fields.contains("loadBalancerIP")
            && !(gains_family && Allocator::of(current).is_some());
        return stays.then(|| ip.clone());
    }
    // MetalLB gives both addresses up when a family goes, and takes the lowest free one.
    if has_both_families(current) && !next.spec.is_dual_stack() && asked.is_none() {
        let primary = next.spec.ip_families.first().copied();
        return kept
            .iter()
            .find(|host| IpFamily::of(host) == primary)
            .map(|host| (*host).to_owned());
    }
    None
}

fn set_families(next: &mut Service, spec: &Spec, current: &Service) {
    // RequireDualStack would give up the one address that it has.
    let must_prefer = match current.spec.ip_family_policy {
        Some(IpFamilyPolicy::PreferDualStack) => true,
        Some(IpFamilyPolicy::RequireDualStack) => false,
        _ => !current.ingress.is_empty(),
    };
    let policy = spec.ip_family_policy.unwrap_or(match spec.ip_families.len() {
        0 | 1 => IpFamilyPolicy::SingleStack,
        _ if must_prefer => IpFamilyPolicy::PreferDualStack,
        _ => IpFamilyPolicy::RequireDualStack,
    });
    let to = &mut next.spec;
    to.ip_family_policy = Some(policy);
    let asked = &spec.ip_families;
    let held = &current.spec.ip_families;
    // Kubernetes adds the second family itself, if the cluster has it. The first cannot change.
    let is_preference = spec.ip_family_policy == Some(IpFamilyPolicy::PreferDualStack);
    if held.is_empty() || (!asked.is_empty() && asked.first() != held.first() && !is_preference) {
        to.ip_families.clone_from(asked);
    }
    if policy == IpFamilyPolicy::SingleStack {
        to.make_single_stack();
    }
}

/// Replaces the keys in `ours` with `wanted`, and returns the keys that are ours now.
fn merge_keys(map: &mut Labels, ours: &[String], wanted: &Labels) -> Vec<String> {
    map.retain(|key, _| !ours.contains(key));
    map.extend(wanted.clone());
    wanted.keys().cloned().collect()
}

/// A merge patch, and the paths that it changes.
#[derive(Debug)]
pub struct Patch {
    pub body: Value,
    pub changed: Vec<String>,
}

/// The merge patch from `before` to `after`. `None` if they are equal.
pub fn difference(before: &Service, after: &Service) -> Option<Patch> {
    if before.spec == after.spec
        && before.meta.labels == after.meta.labels
        && before.meta.annotations == after.meta.annotations
    {
        return None;
    }
    let labels = merge_patch(&json!(before.meta.labels), &json!(after.meta.labels));
    let annotations = merge_patch(&json!(before.meta.annotations), &json!(after.meta.annotations));
    let spec = merge_patch(&json!(before.spec), &json!(after.spec));
    let bookkeeping = [
        APPLIED,
        LAST_EDIT,
        UNDONE,
        RECOVERY,
        RETIRING_SLICES,
        PUBLISHED,
        BEHIND_NAME,
        MANAGEMENT,
        REVISION,
        RELEASED,
        AWAITS_ADDRESS,
    ];
    let mut changed: Vec<_> = labels.keys().map(|key| format!("metadata.labels[{key}]")).collect();
    for key in annotations.keys().filter(|key| !bookkeeping.contains(&key.as_str())) {
        changed.push(format!("metadata.annotations[{key}]"));
    }
    changed.extend(spec.keys().map(|key| format!("spec.{key}")));
    let body = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec});
    Some(Patch { body, changed })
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
