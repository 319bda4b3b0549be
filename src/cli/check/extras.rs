//! Finds the clusters whose deletion would leave CAPK's extra resources behind.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;

use crate::{
    capi::{CLUSTER_NAME, extras},
    k8s::{Api, Failure, Key, Meta, Source},
};

pub const REASON: &str = "EXTRA_RESOURCES";
pub const MESSAGE: &str = "Under infralb, the Deployment and the other resources from CAPK's template outlast the cluster. Start the controller with --delete-extra-resources, which is controller.deleteExtraResources in the chart.";

#[derive(Deserialize)]
struct Extra {
    metadata: Meta,
}

/// The keys of their Clusters. `namespace` is empty for all.
pub async fn left_behind(api: &Api, namespace: &str) -> Result<HashSet<Key>, Failure> {
    let source = Source::new(extras::DEPLOYMENT, namespace).labels(extras::SELECTOR);
    let found: Vec<Extra> = visible(api, &source.only_metadata()).await?;
    if found.is_empty() || is_switched_on(api).await? {
        return Ok(HashSet::new());
    }
    let cluster = |meta: &Meta| Some(Key::new(&meta.namespace, meta.label(CLUSTER_NAME)?));
    Ok(found.iter().filter_map(|extra| cluster(&extra.metadata)).collect())
}

async fn is_switched_on(api: &Api) -> Result<bool, Failure> {
    let source = Source::new(extras::DEPLOYMENT, "").fields("metadata.name=infralb-controller");
    let controllers: Vec<Value> = visible(api, &source).await?;
    Ok(controllers.iter().any(|controller| {
        let args = controller["spec"]["template"]["spec"]["containers"][0]["args"].as_array();
        args.is_some_and(|args| args.contains(&"--delete-extra-resources".into()))
    }))
}

/// `check` works for a user who may not list Deployments, and then has nothing to say of them.
async fn visible<T: serde::de::DeserializeOwned>(
    api: &Api,
    source: &Source,
) -> Result<Vec<T>, Failure> {
    match api.list(source).await {
        Err(failure) if failure.is_forbidden() => Ok(Vec::new()),
        objects => objects,
    }
}
