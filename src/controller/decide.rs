//! Picks the action for an object, and words the reports on it.

use std::collections::BTreeSet;

use super::memory::Memory;
use crate::{
    api::{status::CallError, v1},
    capi::{
        Cluster, FINALIZER, InfraCluster, Intent, MANAGED_BY, PLACEMENT, Subject, is_paused,
        options::{
            ABANDON, DELETE_NAMESPACE, DRY_RUN, EXISTING_SERVICE, HAND_BACK, is_on, source_of,
            switch,
        },
        tenants,
    },
    model::{Reason, name::service_name, text::quote},
    reconcile::Next,
    report::{Event, Report, ReportReason, Status},
};

pub enum Due<'a> {
    Nothing(Next),
    /// The options are invalid.
    Refuse(String),
    Manage(Box<Intent<'a>>),
    DryRun(Box<Intent<'a>>),
    /// The object has `existing-service`.
    Follow,
    HandBack,
    Finalize,
    /// A deletion with `abandon` must not depend on the tenant controller.
    AbandonTenant,
}

pub fn due<'a>(subject: Subject<'a>, cluster: Option<&'a Cluster>, memory: &Memory) -> Due<'a> {
    let Subject { adapter, object } = subject;
    let meta = &object.meta;
    if meta.is_deleting() {
        if meta.has_finalizer(tenants::FINALIZER) && is_on(meta, ABANDON) {
            return Due::AbandonTenant;
        }
        let holds = meta.has_finalizer(FINALIZER)
            || (object.is_managed() && meta.has_finalizer(adapter.upstream_finalizer));
        return if holds { Due::Finalize } else { Due::Nothing(Next::Forget) };
    }
    if !object.is_managed() {
        if meta.has_finalizer(FINALIZER) || meta.annotation(PLACEMENT).is_some() {
            return Due::HandBack;
        }
        if meta.annotation(MANAGED_BY).is_some() || switch(meta, DRY_RUN) == Ok(false) {
            return Due::Nothing(Next::Forget);
        }
    }
    let Some(cluster) = cluster else { return Due::Nothing(Next::OnChange) };
    match Intent::new(subject, &cluster.facts.control_plane_kind) {
        Err(problems) => {
            Due::Refuse(format!("Nothing was changed, because of {problems}. Correct that."))
        }
        Ok(intent) if !object.is_managed() => Due::DryRun(intent.into()),
        Ok(_) if is_on(meta, HAND_BACK) && hand_back_blocker(subject, memory).is_none() => {
            Due::HandBack
        }
        Ok(intent) if intent.options.existing_service.is_some() => Due::Follow,
        Ok(intent) => Due::Manage(intent.into()),
    }
}

/// Whether Kubernetes deleted an object in spite of the finalizer, which it does when a deletion
/// races with the write that adds the first one (kubernetes/kubernetes#77988). `last` is from the
/// watch's own notice of the deletion: an object that is merely missing may have moved.
pub fn skipped_finalizer(last: &InfraCluster) -> bool {
    last.meta.has_finalizer(FINALIZER) && !last.meta.is_deleting() && !is_paused(&last.meta, None)
}

/// The Delete for a deleted object. `None` where it has no Service of its own.
pub fn deletion(subject: Subject) -> Option<v1::DeleteLoadBalancerRequest> {
    let meta = &subject.object.meta;
    subject.target()?;
    let has_its_own = meta.has_finalizer(FINALIZER) && !subject.placement().is_empty();
    let default_name = service_name(&subject.default_target().name);
    let is_users =
        meta.annotation(EXISTING_SERVICE).is_some_and(|name| name.trim() == default_name);
    (has_its_own || !is_users).then(|| v1::DeleteLoadBalancerRequest {
        delete_empty_namespace: is_on(meta, DELETE_NAMESPACE),
        adopt_if: subject.take_over().filter(|_| subject.object.is_managed()),
        ..subject.delete()
    })
}

/// The report on a failed call, with the annotation or field to correct.
pub fn explain(error: &CallError) -> Report {
    let sources: BTreeSet<_> = error.fields.iter().filter_map(|field| source_of(field)).collect();
    let hint = if error.is(Reason::InfraChanged) {
        format!(" The placement is the annotation {PLACEMENT}.")
    } else if error.is(Reason::WouldDisrupt) && sources.contains(PLACEMENT) {
        format!(" Put {EXISTING_SERVICE} back as it was.")
    } else if error.is(Reason::InvalidField) && !sources.is_empty() {
        format!(" On this object, see {}.", Vec::from_iter(sources).join(", "))
    } else {
        String::new()
    };
    let report = Report::of_error(error);
    Report { event: report.event.with_message(&format!("{error}{hint}")), ..report }
}

/// Whether `balancer` has an owner in another namespace and was read with shared credentials. The
/// server hides that from most callers, but not from a controller with cluster-wide RBAC.
pub fn has_foreign_owner(subject: Subject, balancer: &v1::LoadBalancer) -> bool {
    let namespace = &subject.object.meta.namespace;
    let is_own =
        |secret: v1::SecretRef| secret.namespace.is_empty() || secret.namespace == *namespace;
    !subject.object.secret().is_some_and(is_own)
        && balancer.owner().is_some_and(|owner| owner.namespace != *namespace)
}

/// What would undo a hand-back by reapplying `managed-by`, as part of a sentence.
fn hand_back_blocker(subject: Subject, memory: &Memory) -> Option<String> {
    match &subject.object.applier {
        Some(applier) => Some(format!("the field manager {} applies", quote(applier))),
        None => memory.handed_back.map(|_| "another program has put back".into()),
    }
}

/// Replaces the Event of a True `report` with a warning, if a requested hand-back is blocked.
pub fn with_blocked_hand_back(subject: Subject, memory: &Memory, report: Report) -> Report {
    match hand_back_blocker(subject, memory) {
        Some(who) if is_on(&subject.object.meta, HAND_BACK) && report.status == Status::True => {
            let message = format!(
                "The cluster stays with infralb, because {who} {MANAGED_BY}. To hand it back, remove that annotation where it is set, such as in the ClusterClass's template or in Git, and remove {HAND_BACK}."
            );
            Report { event: Event::warning(ReportReason::HandBackBlocked, &message), ..report }
        }
        _ => report,
    }
}
