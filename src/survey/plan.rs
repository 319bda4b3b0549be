//! Which Lists show a fleet's Services: objects → what to ask with each set of credentials.
//!
//! Many Secrets can lead to one infra namespace. If each listed all of it, the work would grow with
//! the square of the fleet, so only the first few do.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::fleet::{Manager, Member, credentials_name};
use crate::api::{status::CallError, v1};

/// How many sets of credentials list all of an infra cluster, and all of one namespace.
const MAX_FULL_LISTERS: usize = 3;
/// Credentials that serve more infra namespaces than this list all of them at once.
const FEW_NAMESPACES: usize = 3;

pub type Secret = Option<v1::SecretRef>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Breadth {
    /// Every Service, so also orphans and those without an owner.
    All,
    /// Only those of the owners that use these credentials.
    Own,
}

/// One set of credentials, and what it is needed for.
#[derive(Default)]
pub struct Plan {
    pub secret: Secret,
    /// The management namespaces of the objects that use it.
    pub users: BTreeSet<String>,
    pub namespaces: BTreeMap<String, Breadth>,
    /// Whether a control plane uses these credentials. Its row then reports their failure.
    pub has_control_plane: bool,
    pub lists_every_namespace: bool,
    /// A read that tells the default namespace and the infra cluster.
    pub probe: Option<v1::GetEndpointRequest>,
    pub default_namespace: Option<String>,
    /// Set where the probe found the infra cluster unavailable.
    pub outage: Option<CallError>,
    infra_id: String,
}

/// Where the member's control plane has its Service, unless its placement says otherwise. Another
/// manager's could be anywhere.
pub fn target(member: Member) -> Option<v1::LoadBalancerRef> {
    if let Manager::Other(_) = member.manager() {
        return None;
    }
    let mut target = member.subject.target()?;
    if target.namespace.is_empty() && member.secret().is_none() {
        target.namespace.clone_from(&member.subject.object.meta.namespace);
    }
    Some(target)
}

/// The management cluster and the `further` Secrets are searched even if no member uses them.
pub fn plans(members: &[Member], further: &[v1::SecretRef]) -> Vec<Plan> {
    let mut plans: HashMap<Secret, Plan> = HashMap::new();
    for secret in further.iter().cloned().map(Some).chain([None]) {
        plans.insert(
            secret.clone(),
            Plan { secret, lists_every_namespace: true, ..Plan::default() },
        );
    }
    for member in members {
        let tenants = member.tenants().map(|(place, secret)| (secret, place.namespace, false));
        let control_plane = target(*member).map(|target| (member.secret(), target.namespace, true));
        for (secret, namespace, is_control_plane) in tenants.into_iter().chain(control_plane) {
            let plan = plans.entry(secret.clone()).or_insert(Plan { secret, ..Plan::default() });
            plan.users.insert(member.subject.object.meta.namespace.clone());
            plan.has_control_plane |= is_control_plane;
            plan.add(&namespace, "");
            if namespace.is_empty() || (plan.probe.is_none() && !plan.lists_every_namespace) {
                let target = v1::LoadBalancerRef {
                    name: "any".into(),
                    namespace,
                    kubeconfig_secret: plan.secret.clone(),
                    ..member.subject.default_target()
                };
                plan.probe = Some(v1::GetEndpointRequest {
                    r#ref: Some(target),
                    allow_absent: true,
                    ..Default::default()
                });
            }
        }
    }
    let mut plans: Vec<_> = plans.into_values().collect();
    plans.sort_by_cached_key(|plan| credentials_name(plan.secret.as_ref()));
    plans
}

impl Plan {
    fn add(&mut self, namespace: &str, infra_id: &str) {
        if !namespace.is_empty() {
            self.namespaces.insert(namespace.into(), Breadth::All);
        }
        if !infra_id.is_empty() {
            infra_id.clone_into(&mut self.infra_id);
        }
    }

    /// Takes in the reply to the probe.
    pub fn learn(&mut self, reply: Result<v1::LoadBalancer, CallError>) {
        let (namespace, infra_id) = match reply {
            Ok(balancer) => (balancer.namespace().to_owned(), balancer.infra_id),
            Err(mut error) if error.is_outage() => {
                // The outage affects every cluster there, so drop the probed Service's name from the message.
                if let Some((_, cause)) =
                    error.message.strip_prefix("Service ").and_then(|rest| rest.split_once(": "))
                {
                    error.message = format!("Listing Services: {cause}");
                }
                self.outage = Some(error);
                return;
            }
            Err(error) => (error.namespace.unwrap_or_default(), String::new()),
        };
        self.add(&namespace, &infra_id);
        let asked = self.probe.as_ref().and_then(|probe| probe.r#ref.as_ref());
        if !namespace.is_empty() && asked.is_some_and(|asked| asked.namespace.is_empty()) {
            self.default_namespace = Some(namespace);
        }
    }
}

/// Picks the few credentials that list a whole cluster or namespace. The rest list only their own Services.
pub fn assign_listers(plans: &mut [Plan]) {
    // The empty namespace means the whole infra cluster.
    let mut listers: HashMap<(String, String), usize> = HashMap::new();
    for plan in plans.iter_mut().filter(|plan| plan.outage.is_none()) {
        let mut is_among_first = |namespace: &str| {
            let count = listers.entry((plan.infra_id.clone(), namespace.into())).or_default();
            *count += 1;
            *count <= MAX_FULL_LISTERS
        };
        plan.lists_every_namespace |=
            is_among_first("") || !(1..=FEW_NAMESPACES).contains(&plan.namespaces.len());
        for (namespace, breadth) in &mut plan.namespaces {
            if !is_among_first(namespace) {
                *breadth = Breadth::Own;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_of_the_secrets_for_one_place_list_all_of_it() {
        let plan = |namespace: &str, infra_id: &str| {
            let mut plan = Plan::default();
            plan.add(namespace, infra_id);
            plan
        };
        let mut plans: Vec<_> = (0..100).map(|_| plan("vms", "a")).collect();
        plans.extend([plan("other", "a"), plan("vms", "b")]);
        assign_listers(&mut plans);
        let picked = |holds: fn(&Plan) -> bool| -> Vec<_> {
            (0..plans.len()).filter(|&index| holds(&plans[index])).collect()
        };
        assert_eq!(picked(|plan| plan.lists_every_namespace), [0, 1, 2, 101]);
        assert_eq!(
            picked(|plan| plan.namespaces.values().all(|breadth| *breadth == Breadth::All)),
            [0, 1, 2, 100, 101]
        );
    }
}
