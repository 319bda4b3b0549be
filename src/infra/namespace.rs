//! Creates a missing namespace, and deletes one only when that can destroy nothing.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{
    Session,
    observed::SERVICE_NAME,
    service::{MANAGED_BY, MANAGER, OWNER},
};
use crate::{
    k8s::{Failure, Kind, Meta, Mode, Source},
    model::{Finding, FindingReason, Owner, Place, Reason, Result, name, text},
};

const NAMESPACE: Kind = Kind::new("v1", "Namespace", "namespaces");

#[derive(Deserialize)]
pub struct Object {
    pub metadata: Meta,
}

#[derive(Deserialize)]
struct Groups {
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    versions: Vec<GroupVersion>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupVersion {
    group_version: String,
}

#[derive(Deserialize)]
struct Resources {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    namespaced: bool,
    #[serde(default)]
    verbs: Vec<String>,
}

pub fn may_write(place: &Place) -> Result<()> {
    if !place.namespace.starts_with("kube-") {
        return Ok(());
    }
    Err(Reason::PolicyDenied.error(format!("{place}: infralb writes to no kube-* namespace, as those are Kubernetes' own. Use another namespace.")))
}

/// Whether Kubernetes put the object there by itself, or will soon remove it with the Service.
fn is_furniture(resource: &str, object: &Meta, place: &Place) -> bool {
    match resource {
        "serviceaccounts" => object.name == "default",
        "configmaps" => object.name == "kube-root-ca.crt",
        "endpoints" => object.name == place.service,
        "endpointslices.discovery.k8s.io" => object.label(SERVICE_NAME) == Some(&place.service),
        _ => false,
    }
}

impl Session {
    pub(super) async fn create_namespace(
        &self,
        place: &Place,
        owner: &Owner,
        mode: Mode,
        caller: &str,
    ) -> Result<()> {
        let mut labels = self.registry.settings.policy.namespace_labels(&owner.namespace);
        labels.insert(MANAGED_BY.into(), MANAGER.into());
        let manifest = json!({"metadata": {"name": place.namespace, "labels": labels, "annotations": {OWNER: owner.to_string()}}});
        let Err(failure) =
            self.cluster.api.create::<IgnoredAny>(&NAMESPACE.all(""), &manifest, mode).await
        else {
            if mode == Mode::Store {
                tracing::info!(caller, %owner, namespace = place.namespace, "created the namespace");
            }
            return Ok(());
        };
        let error = self
            .cluster
            .attempt("`create`", "namespaces", &format!("Namespace {}", place.namespace))
            .failed(&failure);
        match error.reason {
            _ if failure.is_conflict() => Ok(()),
            Reason::InfraForbidden | Reason::InfraRejected => Err(Reason::NamespaceMissing.error(format!(
                "namespace {:?} does not exist on the infra cluster, and its credentials may not create it ({failure}). Create the namespace, or grant `create` on `namespaces`.",
                place.namespace
            ))),
            _ => Err(error),
        }
    }

    /// `Ok(true)` if it deleted the namespace. An outage is an error, so that the caller retries.
    pub(super) async fn delete_namespace(
        &self,
        place: &Place,
        owner: &Owner,
    ) -> Result<Result<bool, Finding>> {
        let (api, path) = (&self.cluster.api, NAMESPACE.one("", &place.namespace));
        let kept = |why: String, remedy: &str| {
            Ok(Err(FindingReason::NamespaceKept.finding(
                format!("Namespace {} was kept, because {why}.", place.namespace),
                remedy,
            )))
        };
        let refused = |verb: &'static str, failure: Failure| match failure.code() {
            Some(400 | 403 | 422) => kept(
                format!("the infra cluster refuses ({failure})"),
                &format!("Delete it by hand, or grant {verb} on `namespaces`."),
            ),
            _ => Err(self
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
            || may_write(place).is_err()
        {
            return kept(
                format!("infralb did not create it for {owner}"),
                "Delete it by hand if nothing needs it.",
            );
        }
        match self.contents(place).await {
            Ok(contents) if contents.is_empty() => {}
            Ok(contents) => {
                return kept(
                    format!("it holds {}", text::relay(&text::some_of(&contents))),
                    "Delete it by hand once nothing in it is needed.",
                );
            }
            Err((_, failure @ Failure::Unreachable(_))) => return refused("`list`", failure),
            Err((what, failure)) => {
                let remedy = "Delete it by hand if it is empty, or let the infra credentials `list` every kind in it.";
                return kept(
                    format!("{} cannot be listed ({failure})", text::relay(&what)),
                    remedy,
                );
            }
        }
        match api.delete::<IgnoredAny>(&path, &namespace).await {
            Err(failure) if !failure.is_not_found() => refused("`delete`", failure),
            result => Ok(Ok(result.is_ok())),
        }
    }

    /// Everything in the namespace that someone put there, or the first kind that cannot be seen.
    async fn contents(&self, place: &Place) -> Result<Vec<String>, (String, Failure)> {
        let api = &self.cluster.api;
        let groups: Groups =
            api.document("/apis").await.map_err(|failure| ("the API groups".into(), failure))?;
        let versions = groups
            .groups
            .into_iter()
            .flat_map(|group| group.versions)
            .map(|version| version.group_version);
        let (mut seen, mut lists) =
            (BTreeSet::from(["events".to_owned(), "events.events.k8s.io".to_owned()]), Vec::new());
        for version in ["v1".to_owned()].into_iter().chain(versions) {
            let (root, group) = version
                .split_once('/')
                .map_or(("api", String::new()), |(group, _)| ("apis", format!(".{group}")));
            let found: Resources = api
                .document(&format!("/{root}/{version}"))
                .await
                .map_err(|failure| (version.clone(), failure))?;
            let stored = |resource: &Resource| {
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
                    .filter(|object| !is_furniture(&resource, object, place))
                    .map(|object| format!("{resource}/{}", object.name)),
            );
        }
        Ok(contents)
    }
}
