//! The calls and their results, after validation.

use std::{hash::Hash, time::Duration};

use super::{
    Address, Binding, CreateToken, Endpoint, Finding, GatewayRef, InfraId, Labels, LoadBalancer,
    Owner, Place, SecretRef, Severity, Spec, Target, Version,
};

#[derive(Clone, Debug, Default)]
pub struct Ensure {
    pub target: Target,
    pub spec: Spec,
    /// Filled in by the server, not by the caller.
    pub imposed: Imposed,
    /// Also the server's: set while the Service is to have routes, or still has some.
    pub binding: Option<Binding>,
    pub wait: Duration,
    /// Set when the caller asks to take over a Service without an owner.
    pub adopt: Option<ServiceMatch>,
    pub dry_run: bool,
    pub published: Option<Address>,
    pub endpoint_in_use: Option<Endpoint>,
    pub infra_id: Option<InfraId>,
    pub create: Create,
    pub view: View,
}

impl Ensure {
    /// The part that says what the Service is to be, without what differs from call to call.
    pub fn desired(&self) -> impl Hash {
        (
            &self.target,
            &self.spec,
            &self.imposed,
            &self.adopt,
            &self.published,
            &self.endpoint_in_use,
        )
    }
}

/// How a load balancer is to be described.
#[derive(Clone, Copy, Debug, Default)]
pub struct View {
    pub not_older_than: Version,
    pub backends: bool,
}

#[derive(Debug)]
pub struct Watch {
    pub target: Target,
    pub backends: bool,
}

#[derive(Debug)]
pub struct CheckCredentials {
    pub target: Target,
    pub gateway: Option<GatewayRef>,
}

/// Something that infralb can use on an infra cluster.
#[derive(Clone, Debug)]
pub struct Permission {
    pub group: &'static str,
    pub resource: &'static str,
    pub verbs: Vec<&'static str>,
    pub cluster_wide: bool,
    pub severity: Severity,
    pub loses: &'static str,
    /// Set where that is not the load balancer's.
    pub namespace: Option<String>,
}

/// Whether an Ensure may make a missing Service.
#[derive(Clone, Copy, Debug, Default)]
pub enum Create {
    #[default]
    Always,
    Never,
    With(CreateToken),
}

/// What the operator's policy sets on a Service, over the caller's values.
#[derive(Clone, Debug, Default, Hash)]
pub struct Imposed {
    pub labels: Labels,
    pub annotations: Labels,
    /// Only for a Service that becomes a load balancer, since it cannot change.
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
    pub create_token: Option<CreateToken>,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum EnsureOutcome {
    Created,
    Updated,
    #[default]
    Unchanged,
    Adopted,
}

#[derive(Clone, Debug, Default)]
pub struct Delete {
    pub target: Target,
    pub wait: Duration,
    pub keep_service: bool,
    pub empty_namespace_too: bool,
    pub adopt: Option<ServiceMatch>,
    pub infra_id: Option<InfraId>,
    pub dry_run: bool,
    pub settle: Option<CreateToken>,
    pub seen: Option<Version>,
}

#[derive(Debug)]
pub struct Deleted {
    pub outcome: DeleteOutcome,
    pub findings: Vec<Finding>,
    pub retry_after: Option<Duration>,
    pub version: Version,
}

#[derive(Debug)]
pub struct Prune {
    pub owner: Owner,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
    pub keep: Vec<String>,
    pub infra_id: Option<InfraId>,
    pub dry_run: bool,
    pub settle: Option<CreateToken>,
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
    pub published: Option<Address>,
    pub endpoint_in_use: Option<Endpoint>,
    pub allow_absent: bool,
    pub infra_id: Option<InfraId>,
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
