//! The RBAC permissions that infralb uses on an infra cluster, and which of them the credentials lack.

use futures::future::try_join_all;
use k8s_openapi::api::{
    authentication::v1::SelfSubjectReview,
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
};

use crate::{
    infra::{Session, gateway},
    k8s::{Kind, Mode},
    model::{CheckCredentials, Permission, Result, Severity},
};

const REVIEW: Kind =
    Kind::new("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");

const WHO_AM_I: Kind =
    Kind::new("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews");

/// The identity and the missing permissions of a set of credentials.
pub struct CheckedCredentials {
    pub api_server: String,
    pub user: Option<String>,
    pub namespace: String,
    pub missing: Vec<Permission>,
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Namespace,
    Cluster,
    /// The Gateway's namespace.
    Gateway,
}

/// The API group, resource, verbs and scope, then the severity and the feature lost if they are missing.
type Use = (&'static str, &'static str, &'static str, Scope, Severity, &'static str);

#[rustfmt::skip]
const USED_WITH_ONE_HOST: &[Use] = &[
    (gateway::GROUP, "gateways", "get list watch", Scope::Gateway, Severity::Info, "a name without advertise-host, and what is wrong with the Gateway"),
];

#[rustfmt::skip]
const USED_WITH_HOSTNAMES: &[Use] = &[
    (gateway::GROUP, "gateways", "get list watch", Scope::Gateway, Severity::Error, "web traffic behind a gateway"),
    (gateway::GROUP, "httproutes", "get list watch create patch delete", Scope::Namespace, Severity::Error, "web traffic behind a gateway"),
];

#[rustfmt::skip]
const USED_WITH_GATEWAY: &[Use] = &[
    (gateway::GROUP, "tlsroutes", "get list watch create patch delete", Scope::Namespace, Severity::Error, "a load balancer behind a gateway"),
    ("coordination.k8s.io", "leases", "get create delete", Scope::Namespace, Severity::Warning, "keeping a name on the gateway while its Service is missing"),
    ("coordination.k8s.io", "leases", "get create delete", Scope::Gateway, Severity::Info, "holding a name against other infra namespaces"),
    (gateway::GROUP, "listenersets", "list watch", Scope::Cluster, Severity::Info, "noticing a ListenerSet that takes a name"),
    ("", "namespaces", "get", Scope::Cluster, Severity::Info, "choosing between listeners that select namespaces"),
];

#[rustfmt::skip]
const USED: &[Use] = {
    use {Scope::*, Severity::*};
    &[
        ("", "services", "get create patch delete", Namespace, Error, "making, changing and deleting load balancers"),
        ("", "services", "list watch", Namespace, Warning, "noticing an address or a change at once, and listing"),
        ("", "events", "list watch", Namespace, Warning, "the cause when an address does not come"),
        ("discovery.k8s.io", "endpointslices", "list watch", Namespace, Warning, "whether a load balancer has a ready backend"),
        ("", "pods", "list watch", Namespace, Warning, "why a load balancer has no backend"),
        ("discovery.k8s.io", "endpointslices", "create patch delete", Namespace, Info, "VMs as backends: Local policy and backend-interface"),
        ("", "endpoints", "get delete", Namespace, Info, "switching a load balancer to VMs as backends"),
        ("kubevirt.io", "virtualmachineinstances", "list watch", Namespace, Info, "VMs as backends, and tenant-nodes"),
        ("", "namespaces", "create", Cluster, Info, "creating a missing namespace"),
        ("", "nodes", "list watch", Cluster, Info, "a NodePort endpoint without advertise-host, and Nodes' zones"),
        ("metallb.io", "ipaddresspools", "list", Cluster, Info, "changing the labels of a load balancer that MetalLB serves"),
        ("cilium.io", "ciliumloadbalancerippools", "list", Cluster, Info, "changing the labels of a load balancer that Cilium serves"),
    ]
};

pub async fn missing_permissions(
    session: &Session,
    request: &CheckCredentials,
) -> Result<CheckedCredentials> {
    let namespace = session.place(&request.target)?.namespace;
    let with_gateway = match request.gateway {
        Some(_) if request.with_hostnames => [USED_WITH_HOSTNAMES, USED_WITH_GATEWAY].concat(),
        Some(_) => [USED_WITH_ONE_HOST, USED_WITH_GATEWAY].concat(),
        None => Vec::new(),
    };
    let mut missing = Vec::new();
    for &(group, resource, verbs, scope, severity, loses) in USED.iter().chain(&with_gateway) {
        let needed_in = match scope {
            Scope::Namespace => Some(namespace.clone()),
            Scope::Cluster => None,
            Scope::Gateway => request.gateway.as_ref().map(|gateway| gateway.namespace.clone()),
        };
        let attributes = |verb: &str| ResourceAttributes {
            group: Some(group.into()),
            resource: Some(resource.into()),
            verb: Some(verb.into()),
            namespace: needed_in.clone(),
            ..ResourceAttributes::default()
        };
        let answers =
            try_join_all(verbs.split(' ').map(|verb| is_allowed(session, attributes(verb))))
                .await?;
        let verbs: Vec<_> = verbs
            .split(' ')
            .zip(answers)
            .filter(|(_, allowed)| !allowed)
            .map(|(verb, _)| verb)
            .collect();
        if !verbs.is_empty() {
            missing.push(Permission {
                group,
                resource,
                verbs,
                cluster_wide: scope == Scope::Cluster,
                severity,
                loses,
                namespace: needed_in.filter(|needed_in| *needed_in != namespace),
            });
        }
    }
    let api_server = session.cluster.api.server().into();
    Ok(CheckedCredentials { api_server, user: user(session).await?, namespace, missing })
}

async fn user(session: &Session) -> Result<Option<String>> {
    let cluster = &session.cluster;
    let question = SelfSubjectReview::default();
    match cluster.api.create::<SelfSubjectReview>(&WHO_AM_I.all(""), &question, Mode::Store).await {
        Ok(answer) => Ok(answer.object.status.and_then(|status| status.user_info?.username)),
        Err(failure) if failure.is_unserved() || failure.is_forbidden() => Ok(None),
        Err(failure) => Err(cluster
            .attempt("`create`", WHO_AM_I.plural, &"Checking the credentials")
            .failed(&failure)),
    }
}

async fn is_allowed(session: &Session, attributes: ResourceAttributes) -> Result<bool> {
    let cluster = &session.cluster;
    let spec =
        SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let question = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = cluster
        .api
        .create::<SelfSubjectAccessReview>(&REVIEW.all(""), &question, Mode::Store)
        .await;
    let answer = answer.map_err(|failure| {
        cluster.attempt("`create`", REVIEW.plural, &"Checking the credentials").failed(&failure)
    })?;
    Ok(answer.object.status.is_some_and(|status| status.allowed))
}
