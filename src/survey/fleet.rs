//! The Cluster API objects that `status` and `check` are about, read with the user's kubeconfig.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{
    api::{status::CallError, v1},
    capi::{
        ADAPTERS, Adapter, CLUSTERS, Cluster, FINALIZER, InfraCluster, MANAGED_BY, PLACEMENT,
        Subject, TenantPlacement, is_paused,
    },
    k8s::{Api, Failure, Key, Kind, Record, Source, Stamp},
    model::{Reason, text},
    tenant::{KUBEVIRT_MACHINE, Machine},
};

#[derive(Default)]
pub struct Fleet {
    objects: Vec<(&'static Adapter, InfraCluster)>,
    clusters: HashMap<Key, Cluster>,
    /// What could not be read, in sentences.
    pub problems: Vec<String>,
}

/// One InfraCluster, with the Cluster that owns it.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub subject: Subject<'a>,
    pub cluster: Option<&'a Cluster>,
}

/// Which controller manages a load balancer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Manager {
    Infralb,
    /// CAPK or Virtink, or for a tenant's Service cloud-provider-kubevirt.
    Upstream,
    /// Such as where upstream has let go and infralb has not taken over.
    #[default]
    None,
    /// The value of `managed-by`.
    #[serde(untagged)]
    Other(String),
}

/// What `status` and `check` say first of each row.
#[derive(Clone, Default, Serialize)]
pub struct Heading {
    pub namespace: String,
    /// The Cluster's name, or the object's where it has no Cluster.
    pub cluster: String,
    /// The InfraCluster's kind and name.
    pub kind: String,
    pub name: String,
    pub manager: Manager,
    pub paused: bool,
}

impl Fleet {
    /// `namespace` is empty for all.
    pub async fn read(api: &Api, namespace: &str) -> anyhow::Result<Self> {
        let clusters = async {
            match list(api, CLUSTERS[0], namespace).await {
                Ok(None) => list(api, CLUSTERS[1], namespace).await,
                clusters => clusters,
            }
        };
        let objects = ADAPTERS.map(|adapter| list(api, adapter.kind, namespace));
        let (clusters, objects) = tokio::join!(clusters, futures::future::join_all(objects));
        let has_any = objects.iter().any(|objects| matches!(objects, Ok(Some(_))));
        let mut fleet = Self::default();
        for (adapter, objects) in ADAPTERS.into_iter().zip(objects) {
            if let (Err(failure), false) = (&objects, has_any) {
                let kind = adapter.kind.name;
                return Err(failure.clone())
                    .with_context(|| format!("cannot list the {kind}s at {}", api.server()));
            }
            let objects = fleet.decode(adapter.kind, objects);
            fleet.objects.extend(objects.into_iter().map(|object| (adapter, object)));
        }
        ensure!(
            has_any,
            "the cluster at {} has neither CAPK's nor Virtink's CRDs, so it is no management cluster. Check --context.",
            api.server()
        );
        let clusters: Vec<Cluster> = fleet.decode(CLUSTERS[0], clusters);
        fleet.clusters = clusters.into_iter().map(|cluster| (cluster.key(), cluster)).collect();
        Ok(fleet)
    }

    /// An object or kind that cannot be read is added to `problems`, and the rest are still returned.
    fn decode<T: DeserializeOwned>(&mut self, kind: Kind, listed: Listed) -> Vec<T> {
        let kind = kind.name;
        let mut objects = Vec::new();
        let listed = listed.unwrap_or_else(|failure| {
            self.problems.push(format!("Cannot list the {kind}s: {failure}"));
            None
        });
        for raw in listed.unwrap_or_default() {
            match serde_json::from_str(raw.get()) {
                Ok(object) => objects.push(object),
                Err(error) => {
                    let key = serde_json::from_str::<Stamp>(raw.get()).map(|stamp| stamp.key());
                    self.problems.push(format!(
                        "The {kind} {} is left out, since it cannot be decoded: {}",
                        key.unwrap_or_default(),
                        text::chain(&error)
                    ));
                }
            }
        }
        objects
    }

    pub fn members(&self) -> Vec<Member<'_>> {
        let mut members = Vec::with_capacity(self.objects.len());
        for (adapter, object) in &self.objects {
            let subject = Subject { adapter, object };
            let key = subject.cluster_name().map(|name| Key::new(&object.meta.namespace, name));
            members.push(Member { subject, cluster: key.and_then(|key| self.clusters.get(&key)) });
        }
        members
    }
}

/// The KubevirtMachines by their Cluster. Empty for a user who may not list them.
pub async fn machines(
    api: &Api,
    namespace: &str,
) -> Result<HashMap<Key, Vec<Arc<Machine>>>, Failure> {
    let mut by_cluster: HashMap<_, Vec<_>> = HashMap::new();
    let machines = match api.list::<Arc<Machine>>(&Source::new(KUBEVIRT_MACHINE, namespace)).await {
        Err(failure) if failure.is_unserved() || failure.is_forbidden() => Vec::new(),
        machines => machines?,
    };
    for machine in machines {
        by_cluster.entry(machine.cluster()).or_default().push(machine);
    }
    Ok(by_cluster)
}

/// `None` where the kind is not installed.
type Listed = Result<Option<Vec<Box<RawValue>>>, Failure>;

async fn list(api: &Api, kind: Kind, namespace: &str) -> Listed {
    match api.list(&Source::new(kind, namespace)).await {
        Err(failure) if failure.is_unserved() => Ok(None),
        // Authorization comes first, so a kind that is not installed is forbidden to most users.
        Err(failure) if failure.is_forbidden() && is_missing(api, kind).await => Ok(None),
        objects => objects.map(Some),
    }
}

async fn is_missing(api: &Api, kind: Kind) -> bool {
    match api.document::<APIResourceList>(&format!("/apis/{}", kind.api_version)).await {
        Ok(served) => served.resources.iter().all(|resource| resource.name != kind.plural),
        Err(failure) => failure.is_unserved(),
    }
}

impl Member<'_> {
    /// Goes by what the controller has written, since `managed-by` only asks for a take-over.
    pub fn manager(self) -> Manager {
        let subject = self.subject;
        let meta = &subject.object.meta;
        let has_taken_over = subject.take_over().is_none() || subject.existing_service().is_some();
        let is_held = meta.annotation(PLACEMENT).is_some() || meta.has_finalizer(FINALIZER);
        match meta.annotation(MANAGED_BY) {
            _ if is_held && has_taken_over => Manager::Infralb,
            _ if subject.object.is_managed() => Manager::None,
            Some(other) => Manager::Other(text::clip(&text::plain(other), 40)),
            None => Manager::Upstream,
        }
    }

    /// Its Secret, with the namespace filled in.
    pub fn secret(self) -> Option<v1::SecretRef> {
        self.completed(self.subject.object.secret())
    }

    /// Where its tenant's load balancers are and the Secret for that, if infralb serves them.
    pub fn tenants(self) -> Option<(TenantPlacement, Option<v1::SecretRef>)> {
        let placement = TenantPlacement::of(&self.subject.object.meta);
        let secret = self.completed(placement.credentials(self.subject.object));
        (!placement.namespace.is_empty()).then_some((placement, secret))
    }

    /// The Secrets of its control plane and of its tenant.
    pub fn secrets(self) -> impl Iterator<Item = v1::SecretRef> {
        self.secret().into_iter().chain(self.tenants().and_then(|(_, secret)| secret))
    }

    fn completed(self, secret: Option<v1::SecretRef>) -> Option<v1::SecretRef> {
        let mut secret = secret?;
        if secret.namespace.is_empty() {
            secret.namespace.clone_from(&self.subject.object.meta.namespace);
        }
        Some(secret)
    }

    pub fn control_plane_kind(&self) -> &str {
        self.cluster.map_or("", |cluster| &cluster.facts.control_plane_kind)
    }

    pub fn heading(self) -> Heading {
        let meta = &self.subject.object.meta;
        Heading {
            namespace: meta.namespace.clone(),
            cluster: self.subject.cluster_name().unwrap_or(&meta.name).into(),
            kind: self.subject.adapter.kind.name.into(),
            name: meta.name.clone(),
            manager: self.manager(),
            paused: is_paused(meta, self.cluster),
        }
    }
}

impl Heading {
    pub fn manager_cell(&self) -> String {
        let manager = match &self.manager {
            Manager::Infralb => "infralb",
            Manager::Upstream => "upstream",
            Manager::None => "none",
            Manager::Other(other) => other,
        };
        if self.paused { format!("{manager} (paused)") } else { manager.into() }
    }
}

pub fn credentials_name(secret: Option<&v1::SecretRef>) -> String {
    match secret {
        Some(secret) => text::plain(&format!("Secret {}/{}", secret.namespace, secret.name)),
        None => "the management cluster".into(),
    }
}

/// Whether the server is unreachable or rejects the user, so that every other call would fail too.
pub fn stops_the_command(error: &CallError) -> bool {
    error.is_server_unreachable()
        || error.is(Reason::CallerUnknown)
        || error.is(Reason::CallerForbidden)
}
