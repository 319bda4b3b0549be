//! The calls and their results, after validation.

use std::{hash::Hash, time::Duration};

use super::{
    Address, AddressKind, Binding, Endpoint, Finding, GatewayRef, Labels, LoadBalancer, Owner,
    Place, SecretRef, Severity, Spec, Target, Version,
};

#[derive(Clone, Debug, Default)]
pub struct Ensure {
    pub target: Target,
    pub spec: Spec,
    pub wait: Duration,
    /// Set when the caller asks to take over a Service without an owner.
    pub adopt: Option<ServiceMatch>,
    pub reclaim: bool,
    pub dry_run: bool,
    pub endpoint_in_use: Option<Endpoint>,
    pub placement: Option<String>,
    pub owner_placement: Option<String>,
    pub view: View,

    // The server fills in the rest.
    pub imposed: Imposed,
    /// Set while the Service is to have routes, or still has some.
    pub binding: Option<Binding>,
    /// The address to keep.
    pub published: Option<Address>,
    /// If clients use a DNS name: the ingress address that the name is assumed to resolve to.
    pub behind_name: Option<Address>,
    /// Whether to write `published` to the Service only after the caller has stored it. In a burst
    /// of creates, those writes then do not delay any load balancer's readiness.
    pub defers_record: bool,
    /// Further annotations of infralb's own. Those without a value are removed.
    pub marks: Vec<(&'static str, Option<String>)>,
}

impl Ensure {
    /// Whether the caller stores no placement.
    pub fn is_plain(&self) -> bool {
        self.placement.is_none() && self.owner_placement.is_none()
    }

    /// The ingress that the Service has to have.
    pub fn kept_ingress(&self) -> Option<&Address> {
        let published =
            self.published.as_ref().filter(|published| published.kind == AddressKind::Ingress);
        published.or(self.behind_name.as_ref())
    }

    /// The part that says what the Service is to be, without what differs from call to call.
    pub fn desired(&self) -> impl Hash {
        (
            &self.target,
            &self.spec,
            &self.imposed,
            &self.adopt,
            (&self.published, &self.behind_name),
            &self.endpoint_in_use,
            (self.defers_record, self.is_plain(), &self.marks),
        )
    }
}

/// How a load balancer is to be described.
#[derive(Clone, Copy, Debug, Default)]
pub struct View {
    pub not_older_than: Version,
    pub backends: bool,
}

#[derive(Clone, Debug)]
pub struct Watch {
    pub target: Target,
    pub backends: bool,
}

#[derive(Debug)]
pub struct CheckCredentials {
    pub target: Target,
    pub gateway: Option<GatewayRef>,
    pub with_hostnames: bool,
}

/// An RBAC permission that infralb uses on an infra cluster.
#[derive(Clone, Debug)]
pub struct Permission {
    pub group: &'static str,
    pub resource: &'static str,
    pub verbs: Vec<&'static str>,
    pub cluster_wide: bool,
    pub severity: Severity,
    pub loses: &'static str,
    /// Set if it is needed in another namespace than the load balancer's.
    pub namespace: Option<String>,
}

/// What the operator's policy sets on a Service, over the caller's values.
#[derive(Clone, Debug, Default, Hash)]
pub struct Imposed {
    pub labels: Labels,
    pub annotations: Labels,
    /// Applied only when a Service becomes a LoadBalancer, since `loadBalancerClass` is immutable.
    pub class: Option<String>,
    pub node_ports: Option<bool>,
}

/// Recognizes a Service that an earlier manager made. An empty field matches any.
#[derive(Clone, Debug, Default, Hash)]
pub struct ServiceMatch {
    pub selector: Labels,
    pub labels: Labels,
}

#[derive(Debug)]
pub struct Ensured {
    pub balancer: LoadBalancer,
    pub outcome: EnsureOutcome,
    pub changed_fields: Vec<String>,
    pub unmanaged_fields: Vec<String>,
    pub warnings: Vec<String>,
    pub owner_placement: String,
    pub forfeited: Option<Address>,
    pub retry_after: Option<Duration>,
}

impl Ensured {
    pub fn new(balancer: LoadBalancer, outcome: EnsureOutcome) -> Self {
        Self {
            balancer,
            outcome,
            changed_fields: Vec::new(),
            unmanaged_fields: Vec::new(),
            warnings: Vec::new(),
            owner_placement: String::new(),
            forfeited: None,
            retry_after: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum EnsureOutcome {
    Created,
    Updated,
    #[default]
    Unchanged,
    Adopted,
    Deferred,
}

#[derive(Clone, Debug, Default)]
pub struct Delete {
    pub target: Target,
    pub wait: Duration,
    pub keep_service: bool,
    /// What replaces the VM backends of a Service that is kept.
    pub selector: Labels,
    pub empty_namespace_too: bool,
    pub adopt: Option<ServiceMatch>,
    pub dry_run: bool,
    pub placement: Option<String>,
    pub owner_placement: Option<String>,
}

#[derive(Debug)]
pub struct Deleted {
    pub outcome: DeleteOutcome,
    pub findings: Vec<Finding>,
    pub retry_after: Option<Duration>,
    pub version: Version,
    pub placement: String,
}

#[derive(Debug)]
pub struct ClaimAll {
    pub owner: Owner,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
    pub placement: String,
    pub reclaim: bool,
}

#[derive(Debug)]
pub struct Prune {
    pub owner: Owner,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
    pub keep: Vec<String>,
    pub dry_run: bool,
    pub placement: Option<String>,
}

#[derive(Debug)]
pub struct Pruned {
    pub outcome: DeleteOutcome,
    pub names: Vec<String>,
    pub findings: Vec<Finding>,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeleteOutcome {
    Deleted,
    Deleting,
    Absent,
    NotOwned,
    Released,
}

#[derive(Debug, Default)]
pub struct Get {
    pub target: Target,
    pub wait: Duration,
    pub explain: bool,
    pub endpoint_in_use: Option<Endpoint>,
    pub allow_absent: bool,
    pub placement: Option<String>,
    pub existing_service: bool,
    pub view: View,
}

#[derive(Debug)]
pub struct List {
    pub owner: OwnerFilter,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
    pub backends: bool,
    pub unowned: bool,
    pub page_size: usize,
    /// The last Service of the previous page.
    pub after: Option<Place>,
}

/// Matches owners; `None` matches any.
#[derive(Debug)]
pub struct OwnerFilter {
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl OwnerFilter {
    pub fn matches(&self, owner: &Owner) -> bool {
        [(&self.kind, &owner.kind), (&self.namespace, &owner.namespace), (&self.name, &owner.name)]
            .iter()
            .all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == *actual))
    }
}

#[derive(Debug)]
pub struct Page {
    pub balancers: Vec<LoadBalancer>,
    pub more: bool,
}
