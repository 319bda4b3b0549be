//! Reads the LoadBalancer Services and Nodes of tenants, with the kubeconfig that Cluster API keeps.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    fleet::Member,
    spinner::Spinner,
    verdict::{State, Verdict},
};
use crate::{
    capi::{
        options::{TENANT_NODES, TENANT_SERVICES, is_on},
        tenants,
    },
    k8s::{Api, Failure, Kind, Record, Secrets, Source, kubeconfig::Credentials},
    model::Reason,
    report::ReportReason,
    tenant::{Node, Service},
};

const PARALLEL_TENANTS: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Contents {
    /// `None` where they were not asked for.
    pub services: Option<Vec<Service>>,
    /// Only with `tenant-nodes`.
    pub nodes: Vec<Node>,
}

/// What a tenant has, or the verdict on a tenant that could not be read.
pub type Reading = Result<Contents, Verdict>;

/// One for each of `members`. `None` where infralb has nothing to do with its Services and Nodes.
pub async fn read(api: &Api, progress: &Spinner, members: &[Member<'_>]) -> Vec<Option<Reading>> {
    let secrets = &Secrets::new(api);
    let jobs = members.iter().map(|member| {
        let meta = &member.subject.object.meta;
        let is_served = is_on(meta, TENANT_SERVICES) || meta.has_finalizer(tenants::FINALIZER);
        let has_nodes = is_on(meta, TENANT_NODES);
        let cluster = member
            .subject
            .cluster_name()
            .filter(|_| (is_served || has_nodes) && !meta.is_deleting());
        let job = async move {
            Some(Box::pin(read_one(secrets, *member, cluster?, is_served, has_nodes)).await)
        };
        (meta.key().to_string(), job)
    });
    progress.gather("Reading the tenants", jobs, PARALLEL_TENANTS).await
}

pub async fn read_one(
    secrets: &Secrets,
    member: Member<'_>,
    cluster: &str,
    with_services: bool,
    with_nodes: bool,
) -> Reading {
    let is_up = member.cluster.is_some_and(|cluster| cluster.facts.initialized);
    let has_been_served = member.subject.object.meta.has_finalizer(tenants::FINALIZER);
    let unless_new = |state| if is_up || has_been_served { state } else { State::Starting };
    let unreachable = |state: State, cause: &dyn std::fmt::Display| {
        let message = format!(
            "The tenant cannot be read, so some of its Services or Nodes may lack a row: {cause}"
        );
        state.because(ReportReason::TenantUnreachable.into(), message)
    };
    let name = tenants::kubeconfig_secret(&member.subject.object.meta, cluster);
    let secret =
        secrets.read(&name).await.map_err(|failure| unreachable(State::Unknown, &failure))?;
    let secret = secret.ok_or_else(|| {
        unless_new(State::Blocked)
            .because(Reason::SecretNotFound.into(), tenants::missing_secret(&name))
    })?;
    let connected = async {
        Credentials::read(&secret, tenants::KUBECONFIG_KEY)?.single_connection_client().await
    };
    let api = connected
        .await
        .map_err(|error| State::Blocked.because(error.reason.into(), error.message))?;
    let (services, nodes) = tokio::try_join!(
        list::<Service>(&api, Kind::SERVICE, with_services),
        list(&api, Kind::NODE, with_nodes)
    )
    .map_err(|failure| {
        unreachable(unless_new(State::Unknown), &format!("{}: {failure}", api.server()))
    })?;
    let services = services.into_iter().filter(Service::wanted).collect();
    Ok(Contents { services: with_services.then_some(services), nodes })
}

async fn list<T: DeserializeOwned>(
    api: &Api,
    kind: Kind,
    is_wanted: bool,
) -> Result<Vec<T>, Failure> {
    if !is_wanted {
        return Ok(Vec::new());
    }
    let listed = timeout(DEADLINE, api.list(&Source::new(kind, ""))).await;
    listed.unwrap_or_else(|_| Err(Failure::Unreachable(format!("no answer within {DEADLINE:?}"))))
}
