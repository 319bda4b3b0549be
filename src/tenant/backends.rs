//! Decides which VMs a Service's traffic goes to: Nodes, machines and pods → names of VMs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    objects::{Fitness, Machine, Node, Slice},
    vms::Vms,
};
use crate::model::name::OBJECT_NAME;

/// The API's limit for a list of VMs.
const MAX_VMS: usize = 1_000;

#[derive(Debug, Default, PartialEq)]
pub struct Backends {
    pub scope: BackendScope,
    /// The VMs that get traffic only while no other can take it.
    pub last_resort: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub enum BackendScope {
    #[default]
    Workers,
    /// No worker is fit, so the control plane's VMs count too.
    WholeCluster,
    /// With Local policy: the VMs that host the Service's ready and terminating pods.
    Hosts { ready: Vec<String>, terminating: Vec<String> },
}

/// What a plain selector finds: every worker.
pub static SELECTOR: Backends = Backends { scope: BackendScope::Workers, last_resort: Vec::new() };

impl Backends {
    /// With Cluster policy any Node forwards to the pods.
    pub fn of_cluster(nodes: &[Arc<Node>], machines: &[Arc<Machine>]) -> Self {
        let vms = Vms::new(machines);
        let has_workers = nodes.iter().any(|node| node.facts.is_worker);
        let scope = match nodes.iter().map(|node| rank(node)).min() {
            Some(Fitness::Fit) => BackendScope::Workers,
            Some(Fitness::NotReady) if has_workers => return Self::default(),
            None => return Self::default(),
            Some(_) => BackendScope::WholeCluster,
        };
        let counts = |is_worker: bool| is_worker || scope == BackendScope::WholeCluster;
        let joined = nodes.iter().filter(|node| counts(node.facts.is_worker));
        let joined =
            joined.map(|node| (vms.of(&node.meta.name, &node.facts.provider_id), rank(node)));
        // A VM that is still booting has no Node, and its pod is ready all the same.
        let made = machines.iter().filter(|machine| counts(machine.facts.is_worker));
        let made = made.map(|machine| (machine.meta.name.as_str(), Fitness::NotReady));
        Self { last_resort: less_fit_vms(joined.chain(made)), scope }
    }

    /// With Local policy only a Node that hosts one of the pods accepts traffic. Endpoints that name
    /// no Node are taken to be on all.
    pub fn of_hosts<'a>(
        slices: &'a [Arc<Slice>],
        nodes: &[Arc<Node>],
        machines: &[Arc<Machine>],
    ) -> Self {
        if slices.iter().any(|slice| slice.hosts.has_nodeless)
            && slices.iter().all(|slice| slice.hosts.ready.is_empty())
        {
            return Self::of_cluster(nodes, machines);
        }
        let vms = Vms::new(machines);
        let nodes: BTreeMap<_, _> =
            nodes.iter().map(|node| (&node.meta.name, &node.facts)).collect();
        let host = |name: &'a String| match nodes.get(name) {
            Some(facts) => (vms.of(name, &facts.provider_id), facts.fitness),
            None => (vms.of(name, ""), Fitness::Fit),
        };
        let ready = || slices.iter().flat_map(|slice| &slice.hosts.ready).map(host);
        let terminating = slices.iter().flat_map(|slice| &slice.hosts.terminating).map(host);
        let scope = BackendScope::Hosts {
            ready: listed(ready().map(|(vm, _)| vm)),
            terminating: listed(terminating.map(|(vm, _)| vm)),
        };
        Self { scope, last_resort: less_fit_vms(ready()) }
    }

    pub fn needs_slices(&self) -> bool {
        *self != SELECTOR
    }
}

/// Under Cluster policy a control plane Node ranks no better than an excluded one.
fn rank(node: &Node) -> Fitness {
    let facts = &node.facts;
    if facts.is_worker { facts.fitness } else { facts.fitness.max(Fitness::Excluded) }
}

/// The VMs that rank below the fittest. A VM that appears twice gets its better rank.
fn less_fit_vms<'a>(vms: impl Iterator<Item = (&'a str, Fitness)>) -> Vec<String> {
    let mut ranks = BTreeMap::new();
    for (vm, fitness) in vms {
        let rank = ranks.entry(vm).or_insert(fitness);
        *rank = fitness.min(*rank);
    }
    let best = ranks.values().min();
    listed(ranks.iter().filter(|(_, rank)| Some(*rank) != best).map(|(vm, _)| *vm))
}

fn listed<'a>(vms: impl Iterator<Item = &'a str>) -> Vec<String> {
    let valid: BTreeSet<_> = vms.filter(|vm| (OBJECT_NAME.holds)(vm)).collect();
    valid.into_iter().take(MAX_VMS).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Derives the Node's role and readiness from its name.
    fn node(name: &str) -> Arc<Node> {
        let ready = if name.contains("down") { "Unknown" } else { "True" };
        let label = match name.split('-').next() {
            Some("cp") => "node-role.kubernetes.io/control-plane",
            Some("excluded") => "node.kubernetes.io/exclude-from-external-load-balancers",
            _ => "other",
        };
        let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
        serde_json::from_value(
            json!({"metadata": {"name": name, "labels": {label: ""}}, "status": status}),
        )
        .unwrap()
    }

    #[test]
    fn under_cluster_policy_only_the_fittest_vms_get_traffic() {
        for (nodes, machines, scope, last_resort) in [
            ("", "", BackendScope::Workers, ""),
            ("cp-down w1", "w1", BackendScope::Workers, ""),
            ("cp w1 down excluded", "w1 booting", BackendScope::Workers, "booting down excluded"),
            ("cp", "", BackendScope::WholeCluster, ""),
            ("cp down excluded", "booting", BackendScope::WholeCluster, "booting down"),
            ("cp-down down", "", BackendScope::Workers, ""),
        ] {
            let machine =
                |name| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
            let found = Backends::of_cluster(
                &nodes.split_whitespace().map(node).collect::<Vec<_>>(),
                &machines.split_whitespace().map(machine).collect::<Vec<_>>(),
            );
            assert_eq!(
                (found.scope, &*found.last_resort.join(" ")),
                (scope, last_resort),
                "{nodes}"
            );
        }
    }
}
