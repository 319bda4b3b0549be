//! The fallback for implementations that [`guard`](super::guard) has no rules for.
//!
//! Each edit to a Service with a published ingress is recorded in an annotation. If the address is lost
//! soon after, the edit is reverted, and recorded so that it is refused from then on.

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    infra::objects::service::{LAST_EDIT, MANAGED_BY, MetaKey, Service, UNDONE},
    model::{KEY_PREFIX, TrafficPolicy, text::some_of},
};

/// An address lost later than this after an edit is not attributed to the edit.
const UNDO_WINDOW: SignedDuration = SignedDuration::from_mins(2);
/// Larger values are left out, so that the record cannot overflow a Service's annotations.
const MAX_VALUE: usize = 1_024;
const MAX_CHANGES: usize = 16;

/// What an implementation may choose an address by. Ports and the selector are not among them:
/// undoing those would cut traffic off for certain. Its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Field {
    #[serde(rename = "loadBalancerIP")]
    LoadBalancerIp,
    ExternalTrafficPolicy,
    DualStack,
    #[serde(untagged)]
    Meta(MetaKey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct FieldChange {
    field: Field,
    from: Option<String>,
    to: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Edit {
    at: Timestamp,
    changes: Vec<FieldChange>,
}

impl Field {
    fn get(&self, service: &Service) -> Option<String> {
        let Service { meta, spec, .. } = service;
        match self {
            Self::LoadBalancerIp => spec.load_balancer_ip.clone(),
            Self::ExternalTrafficPolicy => {
                (spec.external_traffic_policy == Some(TrafficPolicy::Local)).then(|| "Local".into())
            }
            Self::DualStack => spec.is_dual_stack().then(|| "true".into()),
            Self::Meta(key) => key.get(&meta.labels, &meta.annotations).cloned(),
        }
    }

    fn set(&self, service: &mut Service, value: Option<&String>) {
        let Service { meta, spec, .. } = service;
        match (self, value) {
            (Self::LoadBalancerIp, _) => spec.load_balancer_ip = value.cloned(),
            (Self::ExternalTrafficPolicy, Some(_)) => {
                spec.external_traffic_policy = Some(TrafficPolicy::Local);
            }
            (Self::ExternalTrafficPolicy, None) => {
                spec.external_traffic_policy = Some(TrafficPolicy::Cluster);
            }
            (Self::DualStack, Some(_)) => {
                spec.ip_family_policy = Some(crate::model::IpFamilyPolicy::PreferDualStack);
            }
            (Self::DualStack, None) => spec.make_single_stack(),
            (Self::Meta(key), _) => key.set(&mut meta.labels, &mut meta.annotations, value),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::LoadBalancerIp => "loadBalancerIP".into(),
            Self::ExternalTrafficPolicy => "externalTrafficPolicy".into(),
            Self::DualStack => "the address families".into(),
            Self::Meta(key) => key.to_string(),
        }
    }
}

/// Records on `next` how it differs from `current`.
pub fn record(current: &Service, next: &mut Service, now: Timestamp) {
    let keys = [current, &*next]
        .map(|service| MetaKey::all(&service.meta.labels, &service.meta.annotations));
    let is_users = |key: &MetaKey| {
        let (MetaKey::Label(key) | MetaKey::Annotation(key)) = key;
        !key.starts_with(KEY_PREFIX) && key != MANAGED_BY
    };
    let mut fields: BTreeSet<_> =
        keys.into_iter().flatten().filter(is_users).map(Field::Meta).collect();
    fields.extend([Field::LoadBalancerIp, Field::ExternalTrafficPolicy, Field::DualStack]);

    let fits = |change: &FieldChange| {
        change.from.iter().chain(&change.to).all(|value| value.len() <= MAX_VALUE)
    };
    let changes: Vec<_> = fields
        .into_iter()
        .map(|field| FieldChange { from: field.get(current), to: field.get(next), field })
        .filter(|change| change.from != change.to && fits(change))
        .take(MAX_CHANGES)
        .collect();
    if !changes.is_empty() {
        next.store(LAST_EDIT, Some(&Edit { at: now, changes }));
    }
}

/// `current` with its last edit reverted, if it lost its address soon after that edit.
pub fn undone(current: &Service, now: Timestamp) -> Option<Service> {
    let edit: Edit = current.stored(LAST_EDIT)?;
    let lost_at =
        if current.ingress.is_empty() { now } else { current.status_written.unwrap_or(now) };
    if lost_at.duration_since(edit.at) > UNDO_WINDOW {
        return None;
    }
    let mut next = current.clone();
    let mut undone = edit.changes;
    undone.retain(|change| change.field.get(current) == change.to);
    for change in &undone {
        change.field.set(&mut next, change.from.as_ref());
    }
    undone.extend(current.stored::<Vec<FieldChange>>(UNDONE).unwrap_or_default());
    undone.truncate(MAX_CHANGES);
    next.meta.annotations.remove(LAST_EDIT);
    next.store(UNDONE, Some(&undone));
    Some(next)
}

/// Says which of the changes that were undone `next` would make again.
pub fn repeats_undone(current: &Service, next: &Service) -> Option<String> {
    let undone: Vec<FieldChange> = current.stored(UNDONE)?;
    let repeated: Vec<_> = undone
        .iter()
        .filter(|change| {
            change.field.get(next) == change.to && change.field.get(current) != change.to
        })
        .map(|change| change.field.name())
        .collect();
    (!repeated.is_empty()).then(|| {
        format!(
            "the address was lost just after this change to {}, so infralb undid it (if that was chance, remove the annotation {UNDONE} from the Service)",
            some_of(&repeated)
        )
    })
}
