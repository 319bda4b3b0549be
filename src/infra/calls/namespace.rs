//! Creates a missing namespace, and deletes one only when that can destroy nothing.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResource, APIResourceList};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    infra::{
        Session, gateway,
        objects::{
            observed::{Object, SERVICE_NAME},
            service::{MANAGED_BY, MANAGER, OWNER},
        },
        ownership::management::{self, Claim, MANAGEMENT},
    },
    k8s::{Api, Failure, Kind, Meta, Mode, Source},
    model::{Finding, FindingReason, Owner, Place, Reason, Result, name, text},
};

pub fn may_write(place: &Place) -> Result<()> {
    if !place.namespace.starts_with("kube-") {
        return Ok(());
    }
    Err(Reason::PolicyDenied.error(format!("{place}: infralb writes to no kube-* namespace, as those are Kubernetes' own. Use another namespace.")))
}

/// Whether Kubernetes put the object there by itself, or it goes with the Service.
fn is_incidental(resource: &str, object: &Meta, place: &Place, mode: Mode) -> bool {
    match resource {
        "serviceaccounts" => object.name == "default",
        "configmaps" => object.name == "kube-root-ca.crt",
        // In a dry run the Service itself is still there.
        "services" => mode == Mode::DryRun && object.name == place.service,
        "endpoints" => object.name == place.service,
        "endpointslices.discovery.k8s.io" => object.label(SERVICE_NAME) == Some(&place.service),
        "tlsroutes.gateway.networking.k8s.io" | "httproutes.gateway.networking.k8s.io" => {
            mode == Mode::DryRun && object.label(gateway::SERVICE) == Some(&place.service)
        }
        "leases.coordination.k8s.io" => {
            mode == Mode::DryRun && object.label(MANAGED_BY) == Some(MANAGER)
        }
        _ => false,
    }
}

/// The labels that the namespace has, or would be made with. `None` where they may not be read.
pub async fn labels(
    session: &Session,
    name: &str,
    owner: &Owner,
) -> Result<Option<BTreeMap<String, String>>> {
    let mut labels: BTreeMap<_, _> =
        match session.cluster.api.get::<Object>(&Kind::NAMESPACE.one("", name)).await {
            Ok(Some(namespace)) => namespace.metadata.labels.into(),
            Ok(None) => session.registry.policy().namespace_labels(&owner.namespace).into(),
            Err(failure) if failure.is_forbidden() => return Ok(None),
            Err(failure) => {
                return Err(session
                    .cluster
                    .attempt("`get`", "namespaces", &format!("Namespace {name}"))
                    .failed(&failure));
            }
        };
    labels.insert("kubernetes.io/metadata.name".into(), name.into());
    Ok(Some(labels))
}

pub async fn create(
    session: &Session,
    place: &Place,
    owner: &Owner,
    claim: &Claim,
    mode: Mode,
    caller: &str,
) -> Result<()> {
    let mut labels = session.registry.policy().namespace_labels(&owner.namespace);
    labels.insert(MANAGED_BY.into(), MANAGER.into());
    let annotations = json!({OWNER: owner.to_string(), MANAGEMENT: claim.stored()});
    let metadata = json!({"name": place.namespace, "labels": labels, "annotations": annotations});
    let manifest = json!({"metadata": metadata});
    let Err(failure) =
        session.cluster.api.create::<IgnoredAny>(&Kind::NAMESPACE.all(""), &manifest, mode).await
    else {
        if mode == Mode::Store {
            tracing::info!(caller, %owner, namespace = place.namespace, "created the namespace");
        }
        return Ok(());
    };
    let error = session
        .cluster
        .attempt("`create`", "namespaces", &format!("Namespace {}", place.namespace))
        .failed(&failure);
    if failure.is_conflict() {
        return Ok(());
    }
    match error.reason {
        Reason::InfraForbidden | Reason::InfraRejected => Err(Reason::NamespaceMissing.error(format!(
            "namespace {:?} does not exist on the infra cluster, and its credentials may not create it ({failure}). Create the namespace, or grant `create` on `namespaces`.",
            place.namespace
        ))),
        _ => Err(error),
    }
}

/// `Ok(true)` if it deleted the namespace. An outage is an error, so that the caller retries.
pub async fn delete(
    session: &Session,
    place: &Place,
    owner: &Owner,
    claim: &Claim,
    mode: Mode,
) -> Result<Result<bool, Finding>> {
    let api = &session.cluster.api;
    let path = Kind::NAMESPACE.one("", &place.namespace);
    let kept = |why: String, remedy: &str| {
        Ok(Err(FindingReason::NamespaceKept
            .finding(format!("Namespace {} was kept, because {why}.", place.namespace), remedy)))
    };
    let refused = |verb: &'static str, failure: Failure| match failure.code() {
        Some(400 | 403 | 422) => kept(
            format!("the infra cluster refuses ({failure})"),
            &format!("Delete it by hand, or grant {verb} on `namespaces`."),
        ),
        _ => Err(session
            .cluster
            .attempt(verb, "namespaces", &format!("Namespace {}", place.namespace))
            .failed(&failure)),
    };
    let namespace = match api.get::<Object>(&path).await {
        Ok(Some(namespace)) if !namespace.metadata.is_deleting() => namespace.metadata,
        Ok(_) => return Ok(Ok(false)),
        Err(failure) => return refused("`get`", failure),
    };
    if namespace.label(MANAGED_BY) != Some(MANAGER)
        || namespace.annotation(OWNER) != Some(&owner.to_string())
        || management::check(Claim::of(&namespace).as_ref(), &session.management, Some(claim))
            .is_err()
        || may_write(place).is_err()
    {
        return kept(
            format!("infralb did not create it for {owner}"),
            "Delete it by hand if nothing needs it.",
        );
    }
    match contents(api, place, mode).await {
        Ok(contents) if contents.is_empty() => {}
        Ok(contents) => {
            return kept(
                format!("it holds {}", text::relay(&text::some_of(&contents))),
                "Delete it by hand once nothing in it is needed.",
            );
        }
        Err((
            _,
            failure @ (Failure::Unreachable(_) | Failure::Throttled(_) | Failure::Backlog(_)),
        )) => return refused("`list`", failure),
        Err((what, failure)) => {
            let remedy = "Delete it by hand if it is empty, or let the infra credentials `list` every kind in it.";
            return kept(format!("{} cannot be listed ({failure})", text::relay(&what)), remedy);
        }
    }
    match api.delete(&path, &namespace, mode).await {
        Err(failure) if !failure.is_not_found() => refused("`delete`", failure),
        result => Ok(Ok(result.is_ok())),
    }
}

/// The objects in the namespace that are not incidental. The error names the first kind that cannot be
/// listed.
async fn contents(api: &Api, place: &Place, mode: Mode) -> Result<Vec<String>, (String, Failure)> {
    let groups: APIGroupList =
        api.document("/apis").await.map_err(|failure| ("the API groups".into(), failure))?;
    let versions = groups
        .groups
        .into_iter()
        .flat_map(|group| group.versions)
        .map(|version| version.group_version);
    let mut seen = BTreeSet::from(["events".to_owned(), "events.events.k8s.io".to_owned()]);
    let mut lists = Vec::new();
    for version in ["v1".to_owned()].into_iter().chain(versions) {
        let group = version.split_once('/').map(|(group, _)| format!(".{group}"));
        let root = if group.is_some() { "apis" } else { "api" };
        let group = group.unwrap_or_default();
        let found: APIResourceList = api
            .document(&format!("/{root}/{version}"))
            .await
            .map_err(|failure| (version.clone(), failure))?;
        let stored = |resource: &APIResource| {
            resource.namespaced
                && (name::OBJECT_NAME.holds)(&resource.name)
                && resource.verbs.iter().any(|verb| verb == "list")
        };
        for resource in found.resources.into_iter().filter(stored) {
            let qualified = format!("{}{group}", resource.name);
            if seen.insert(qualified.clone()) {
                lists.push((
                    qualified,
                    Source::at(format!(
                        "/{root}/{version}/namespaces/{}/{}",
                        place.namespace, resource.name
                    ))
                    .only_metadata(),
                ));
            }
        }
    }
    let mut lists = stream::iter(lists)
        .map(|(resource, source)| async move { (resource, api.list::<Object>(&source).await) })
        .buffered(8);
    let mut contents = Vec::new();
    while let Some((resource, objects)) = lists.next().await {
        let objects = objects
            .map_err(|failure| (resource.clone(), failure))?
            .into_iter()
            .map(|object| object.metadata);
        contents.extend(
            objects
                .filter(|object| !is_incidental(&resource, object, place, mode))
                .map(|object| format!("{resource}/{}", object.name)),
        );
    }
    Ok(contents)
}
