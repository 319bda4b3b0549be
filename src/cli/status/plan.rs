//! Which Lists show a fleet's Services: objects → what to ask with each set of credentials.
//!
//! Many Secrets can lead to one infra namespace. If each listed all of it, the work would grow with
//! the square of the fleet, so only the first few do.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{
    api::{status::CallError, v1},
    capi::Placement,
    cli::fleet::{Manager, Member, credentials_name},
};

/// How many sets of credentials list all of an infra cluster, and all of one namespace.
const SEARCHERS: usize = 3;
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
    /// Whether a cluster's row shows it when these credentials fail.
    pub has_control_plane: bool,
    pub lists_every_namespace: bool,
    /// A read that tells the default namespace and the infra cluster, where the objects do not.
    pub probe: Option<v1::GetEndpointRequest>,
    pub default_namespace: Option<String>,
    /// Set where the probe found the infra cluster unavailable.
    pub outage: Option<CallError>,
    infra_id: String,
}

/// Where the member's control plane has its Service. Another manager's could be anywhere.
pub fn placement(member: Member) -> Option<Placement> {
    if let Manager::Other(_) = member.manager() {
        return None;
    }
    let mut placement = member.subject.placement()?;
    if placement.namespace.is_empty() && member.secret().is_none() {
        placement.namespace.clone_from(&member.subject.object.meta.namespace);
    }
    Some(placement)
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
        let user = &member.subject.object.meta.namespace;
        if let Some((tenants, secret)) = member.tenants() {
            let plan = plans.entry(secret.clone()).or_insert(Plan { secret, ..Plan::default() });
            plan.users.insert(user.clone());
            plan.add(&tenants.namespace, &tenants.infra);
        }
        let Some(placement) = placement(*member) else { continue };
        let secret = member.secret();
        let plan = plans.entry(secret.clone()).or_insert(Plan { secret, ..Plan::default() });
        plan.users.insert(user.clone());
        plan.has_control_plane = true;
        plan.add(&placement.namespace, &placement.infra);
        let needs_id = plan.infra_id.is_empty() && !plan.lists_every_namespace;
        if placement.namespace.is_empty() || (needs_id && plan.probe.is_none()) {
            plan.probe =
                Some(v1::GetEndpointRequest { backends: false, ..member.subject.get(&placement) });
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
    pub fn learn(&mut self, reply: Result<v1::GetEndpointResponse, CallError>) {
        let (namespace, infra_id) = match reply {
            Ok(reply) => {
                let balancer = reply.load_balancer.unwrap_or_default();
                (balancer.namespace().to_owned(), balancer.infra_id)
            }
            Err(mut error) if error.is_outage() => {
                // It holds for all the clusters there, not only for the Service that was asked for.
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

/// Picks the credentials that list more than their own.
pub fn share_out(plans: &mut [Plan]) {
    // The empty namespace stands for the whole infra cluster.
    let mut listers: HashMap<(String, String), usize> = HashMap::new();
    for plan in plans.iter_mut().filter(|plan| plan.outage.is_none()) {
        let mut is_among_first = |namespace: &str| {
            let count = listers.entry((plan.infra_id.clone(), namespace.into())).or_default();
            *count += 1;
            *count <= SEARCHERS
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
        share_out(&mut plans);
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
