//! Finds the load balancer that a command's NAME means, which may be that of a Cluster API object.

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::args::Named;
use crate::{
    api::{client::Client, status::CallError, v1},
    capi::{ADAPTERS, Adapter, CLUSTERS, Cluster, InfraCluster, Subject},
    k8s::{Api, Failure, Kind},
    model::{name, text::quote},
};

pub struct Chosen {
    pub target: v1::LoadBalancerRef,
    /// Set if NAME was that of a Cluster or an InfraCluster.
    object: Option<(&'static Adapter, InfraCluster)>,
}

impl Chosen {
    pub fn subject(&self) -> Option<Subject<'_>> {
        self.object.as_ref().map(|(adapter, object)| Subject { adapter, object })
    }

    /// The read that also checks an object's endpoint against the Service.
    pub fn get(&self) -> v1::GetEndpointRequest {
        let request = self.subject().map(Subject::get);
        v1::GetEndpointRequest {
            r#ref: Some(self.target.clone()),
            allow_absent: false,
            backends: false,
            ..request.unwrap_or_default()
        }
    }

    /// The target, with the name and namespace at which `balancer` was found.
    pub fn found_at(&self, balancer: &v1::LoadBalancer) -> v1::LoadBalancerRef {
        let v1::LoadBalancerRef { name, namespace, .. } =
            balancer.r#ref.clone().unwrap_or_default();
        v1::LoadBalancerRef { name, namespace, ..self.target.clone() }
    }

    pub async fn resolve(&self, client: &Client) -> Result<v1::LoadBalancerRef, CallError> {
        if self.subject().is_none_or(|subject| subject.placement().is_empty()) {
            return Ok(self.target.clone());
        }
        Ok(self.found_at(
            &client.get(v1::GetEndpointRequest { allow_absent: true, ..self.get() }).await?,
        ))
    }
}

impl Named {
    pub async fn choose(&self) -> anyhow::Result<Chosen> {
        let common = &self.common;
        let namespace = common.connection.namespace().await?;
        let Some((kind, name)) = self.name.split_once('/') else {
            let target = v1::LoadBalancerRef {
                owner: Some(common.owner(namespace, &self.name)),
                name: self.name.clone(),
                namespace: common.infra_namespace(),
                kubeconfig_secret: common.secret(),
            };
            return Ok(Chosen { target, object: None });
        };
        let adapter = adapter_named(kind);
        ensure!(
            (adapter.is_some() || is_named(CLUSTERS[0], kind)) && (name::OBJECT_NAME.holds)(name),
            "{} is none of NAME, cluster/NAME, kubevirtcluster/NAME and virtinkcluster/NAME",
            quote(&self.name)
        );
        let api = common.connection.management().await?;
        let (adapter, name) = match adapter {
            Some(adapter) => (adapter, name.to_owned()),
            None => infrastructure_of(api, &namespace, name).await?,
        };
        let shown = format!("{} {namespace}/{name}", adapter.kind.name);
        let object: InfraCluster = api
            .document(&adapter.kind.one(&namespace, &name))
            .await
            .with_context(|| format!("cannot read the {shown}"))?;
        let subject = Subject { adapter, object: &object };
        let Some(target) = subject.target() else {
            bail!(
                "no Cluster owns the {shown} yet, so it has no load balancer. Check its Cluster's infrastructureRef."
            );
        };
        Ok(Chosen { target, object: Some((adapter, object)) })
    }

    /// For the commands that write. Rejects `KIND/NAME`, since only the controller changes those.
    pub async fn choose_own(&self) -> anyhow::Result<v1::LoadBalancerRef> {
        ensure!(
            !self.name.contains('/'),
            "the controller manages the load balancer of {}. Edit or delete that object instead.",
            quote(&self.name)
        );
        Ok(self.choose().await?.target)
    }
}

/// As with kubectl: the kind or its plural, in any case, with or without its group.
fn is_named(kind: Kind, typed: &str) -> bool {
    let short = typed.split('.').next().unwrap_or_default();
    [kind.name, kind.plural].iter().any(|known| known.eq_ignore_ascii_case(short))
}

fn adapter_named(typed: &str) -> Option<&'static Adapter> {
    ADAPTERS.into_iter().find(|adapter| is_named(adapter.kind, typed))
}

/// The InfraCluster that a Cluster refers to. With ClusterClass its name is generated.
async fn infrastructure_of(
    api: &Api,
    namespace: &str,
    cluster: &str,
) -> anyhow::Result<(&'static Adapter, String)> {
    let shown = format!("Cluster {namespace}/{cluster}");
    let found: Value = read_cluster(api, namespace, cluster)
        .await
        .with_context(|| format!("cannot read the {shown}"))?;
    let reference = &found["spec"]["infrastructureRef"];
    let (Some(kind), Some(name)) = (reference["kind"].as_str(), reference["name"].as_str()) else {
        bail!(
            "the {shown} has no infrastructureRef yet. `kubectl describe` shows what it waits for."
        );
    };
    match adapter_named(kind) {
        Some(adapter) if (name::OBJECT_NAME.holds)(name) => Ok((adapter, name.into())),
        _ => bail!(
            "the infrastructure of the {shown} is {}, which is no KubevirtCluster or VirtinkCluster",
            quote(&format!("{kind}/{name}"))
        ),
    }
}

/// The Cluster that owns `subject`.
pub async fn cluster_of(api: &Api, subject: Subject<'_>) -> Result<Option<Cluster>, Failure> {
    let Some(name) = subject.cluster_name().filter(|name| (name::OBJECT_NAME.holds)(name)) else {
        return Ok(None);
    };
    read_cluster(api, &subject.object.meta.namespace, name).await.map(Some)
}

/// In the newest version that is served.
async fn read_cluster<T: DeserializeOwned>(
    api: &Api,
    namespace: &str,
    name: &str,
) -> Result<T, Failure> {
    let [newer, older] = CLUSTERS.map(|kind| kind.one(namespace, name));
    match api.document(&newer).await {
        // A version that is not served answers in plain text.
        Err(Failure::Foreign(404)) => api.document(&older).await,
        found => found,
    }
}
