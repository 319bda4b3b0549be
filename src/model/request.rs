//! The calls and their results, after validation.

use std::time::Duration;

use super::{Address, Finding, Labels, LoadBalancer, Owner, Place, SecretRef, Spec, Target};

#[derive(Clone, Debug, Hash)]
pub struct Ensure {
    pub target: Target,
    pub spec: Spec,
    pub wait: Duration,
    /// Set when the caller asks to take over a Service without an owner.
    pub adopt: Option<ServiceMatch>,
    pub dry_run: bool,
    pub published: Option<Address>,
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
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum EnsureOutcome {
    Created,
    Updated,
    Unchanged,
    Adopted,
}

#[derive(Clone, Debug)]
pub struct Delete {
    pub target: Target,
    pub wait: Duration,
    pub keep_service: bool,
    pub empty_namespace_too: bool,
    pub adopt: Option<ServiceMatch>,
}

#[derive(Debug)]
pub struct Deleted {
    pub outcome: DeleteOutcome,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeleteOutcome {
    Deleted,
    Deleting,
    Absent,
    NotOwned,
    Released,
}

#[derive(Debug)]
pub struct Get {
    pub target: Target,
    pub wait: Duration,
    pub explain: bool,
    pub published: Option<Address>,
}

#[derive(Debug)]
pub struct List {
    pub owner: OwnerFilter,
    pub namespace: Option<String>,
    pub secret: Option<SecretRef>,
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
