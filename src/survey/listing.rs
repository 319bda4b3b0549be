//! Reads a fleet's Services with concurrent Lists, one for each set of credentials. A cluster gets
//! its own Get only if the List does not answer for it.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, stream};

use super::{
    fleet::{Member, credentials_name, stops_the_command},
    plan::{self, Breadth, Plan, Secret},
    spinner::Spinner,
};
use crate::{
    api::{client::Client, status::CallError, v1},
    model::{Reason, match_endpoint, name::service_name},
};

const PARALLEL_CALLS: usize = 256;
const PARALLEL_NAMESPACES: usize = 8;

pub type Lookup = Result<v1::LoadBalancer, CallError>;

pub struct Survey {
    /// The control plane's load balancer of each member, where there is one to look for.
    pub control_planes: Vec<Option<Lookup>>,
    pub listings: Vec<Listing>,
    /// What could not be read, and shows in no row.
    pub problems: Vec<String>,
}

/// What one set of credentials shows.
#[derive(Default)]
pub struct Listing {
    pub secret: Secret,
    default_namespace: Option<String>,
    /// By namespace and the Service's name.
    pub services: HashMap<(String, String), v1::LoadBalancer>,
    /// Why the credentials cannot be used at all.
    failure: Option<CallError>,
    /// Why a namespace could not be listed.
    refusals: Vec<CallError>,
}

impl Survey {
    /// `namespace` is the owners', or empty. `further` are Secrets that are only searched for orphans.
    pub async fn take(
        client: &Client,
        progress: &Spinner,
        namespace: &str,
        members: &[Member<'_>],
        further: Vec<v1::SecretRef>,
    ) -> Result<Self, CallError> {
        let mut plans = plan::plans(members, &further);
        let jobs = plans.iter_mut().map(|plan| {
            let name = credentials_name(plan.secret.as_ref());
            let job = async move {
                if let Some(probe) = plan.probe.clone() {
                    plan.learn(client.get(probe).await);
                }
            };
            (name, job)
        });
        progress.gather("Finding the infra clusters", jobs, PARALLEL_CALLS).await;
        plan::assign_listers(&mut plans);
        let jobs = plans.iter().map(|plan| {
            (credentials_name(plan.secret.as_ref()), Listing::read(client, plan, namespace))
        });
        let listings = progress.gather("Listing the Services", jobs, PARALLEL_CALLS).await;
        let mut problems = Vec::new();
        for (plan, listing) in plans.iter().zip(&listings) {
            if let Some(error) = listing.failure.as_ref().filter(|error| stops_the_command(error)) {
                return Err(error.clone());
            }
            // The management cluster is always searched, but a failure there matters only if a
            // cluster uses it.
            let is_needed = plan.secret.is_some() || !plan.users.is_empty();
            let failure =
                if is_needed && !plan.has_control_plane { listing.failure.as_ref() } else { None };
            if let Some(error) = failure.or(listing.refusals.first()) {
                let name = credentials_name(plan.secret.as_ref());
                problems.push(format!(
                    "Tenants' load balancers and orphans may be missing for {name}. {error}"
                ));
            }
        }

        let by_secret: HashMap<_, _> =
            listings.iter().map(|listing| (&listing.secret, listing)).collect();
        let jobs = members.iter().map(|member| {
            let listing = by_secret.get(&member.secret()).copied();
            (member.subject.object.meta.key().to_string(), control_plane(client, *member, listing))
        });
        let control_planes = progress.gather("Reading Services", jobs, PARALLEL_CALLS).await;
        Ok(Self { control_planes, listings, problems })
    }
}

fn is_about_a_namespace(error: &CallError) -> bool {
    [Reason::InfraForbidden, Reason::PolicyDenied, Reason::InvalidField]
        .into_iter()
        .any(|reason| error.is(reason))
}

impl Listing {
    /// Whether every namespace that was asked for could be listed.
    pub fn is_complete(&self) -> bool {
        self.failure.is_none() && self.refusals.is_empty()
    }

    async fn read(client: &Client, plan: &Plan, owners: &str) -> Self {
        let mut listing = Self {
            secret: plan.secret.clone(),
            default_namespace: plan.default_namespace.clone(),
            failure: plan.outage.clone(),
            ..Self::default()
        };
        if listing.failure.is_none() {
            listing.failure = listing.fill(client, plan, owners).await.err();
        }
        listing
    }

    async fn fill(&mut self, client: &Client, plan: &Plan, owners: &str) -> Result<(), CallError> {
        let list = |namespace: &str, breadth| {
            let owners = match plan.users.first() {
                Some(only) if breadth == Breadth::Own && plan.users.len() == 1 => only,
                _ => owners,
            };
            client.list(v1::ListLoadBalancersRequest {
                owner: Some(v1::Owner { namespace: owners.into(), ..Default::default() }),
                namespace: namespace.into(),
                kubeconfig_secret: plan.secret.clone(),
                page_size: 1_000,
                backends: true,
                unowned: breadth == Breadth::All,
                ..Default::default()
            })
        };
        if plan.lists_every_namespace {
            // Credentials that may not list everywhere give their default namespace, or a refusal.
            match list("", Breadth::All).await {
                Ok(balancers) => self.add(balancers),
                Err(error) if is_about_a_namespace(&error) => {}
                Err(error) => return Err(error),
            }
        }
        let seen: HashSet<_> = self.services.keys().map(|(namespace, _)| namespace).collect();
        let left: Vec<_> =
            plan.namespaces.iter().filter(|(namespace, _)| !seen.contains(namespace)).collect();
        let mut replies = stream::iter(left)
            .map(|(namespace, breadth)| list(namespace, *breadth))
            .buffered(PARALLEL_NAMESPACES);
        while let Some(reply) = replies.next().await {
            match reply {
                Ok(balancers) => self.add(balancers),
                Err(error) if is_about_a_namespace(&error) => self.refusals.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn add(&mut self, balancers: Vec<v1::LoadBalancer>) {
        for balancer in balancers {
            self.services
                .insert((balancer.namespace().into(), balancer.service_name.clone()), balancer);
        }
    }

    /// The listed Service at `target`, if it says what a Get would.
    fn find(&self, member: Member, target: &v1::LoadBalancerRef) -> Option<v1::LoadBalancer> {
        let subject = member.subject;
        let namespace = match target.namespace.as_str() {
            "" => self.default_namespace.clone()?,
            namespace => namespace.into(),
        };
        let mut balancer = self.services.get(&(namespace, service_name(&target.name)))?.clone();
        // A List checks only the published address that is stored on the Service.
        if let (None, Some(endpoint)) = (&balancer.published_address, subject.object.endpoint()) {
            let addresses: Vec<_> = balancer.known_addresses().collect();
            let ports: Vec<_> =
                balancer.ports.iter().filter_map(|port| port.port.try_into().ok()).collect();
            balancer.published_address =
                match_endpoint(&endpoint, &addresses, &ports).map(Into::into);
        }
        // In any other case a Get is needed: the placement may name another Service, or a lost address.
        let is_settled = subject.owns(&balancer) && subject.published(&balancer).is_some();
        (is_settled || subject.placement().is_empty()).then_some(balancer)
    }
}

async fn control_plane(
    client: &Client,
    member: Member<'_>,
    listing: Option<&Listing>,
) -> Option<Lookup> {
    let listing = listing?;
    let target = plan::target(member)?;
    if let Some(failure) = &listing.failure {
        return Some(Err(failure.clone()));
    }
    if let Some(listed) = listing.find(member, &target) {
        return Some(Ok(listed));
    }
    Some(Box::pin(client.get(member.subject.get())).await)
}
