//! Finds the Nodes that will never match their Machine: observations → problems.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{
    objects::{Machine, Node, UNINITIALIZED},
    vms::{PROVIDER_PREFIX, Vms},
};
use crate::model::text::{quote, some_of};

const MAX_PROVIDER_ID: usize = 512;

pub struct Mismatch {
    pub machine: Arc<Machine>,
    pub kubevirt_machine: Arc<Machine>,
    pub node: String,
    pub node_id: String,
}

/// The Machines without a `nodeRef` whose Node exists with another providerID.
pub fn mismatches(
    machines: &[Arc<Machine>],
    kubevirt_machines: &[Arc<Machine>],
    nodes: &[Arc<Node>],
) -> Vec<Mismatch> {
    let vms = Vms::new(kubevirt_machines);
    let mismatch = |machine: &Arc<Machine>| {
        let name = &machine.facts.infrastructure;
        let kubevirt_machine = kubevirt_machines.iter().find(|found| found.meta.name == *name)?;
        let own =
            || nodes.iter().filter(|node| vms.of(&node.meta.name, &node.facts.provider_id) == name);
        if own().any(|node| node.facts.provider_id == expected_id(kubevirt_machine)) {
            return None;
        }
        let node = own().find(|node| !node.facts.provider_id.is_empty())?;
        Some(Mismatch {
            machine: machine.clone(),
            kubevirt_machine: kubevirt_machine.clone(),
            node: node.meta.name.clone(),
            node_id: node.facts.provider_id.clone(),
        })
    };
    machines
        .iter()
        .filter(|machine| !machine.facts.has_node && !machine.meta.is_deleting())
        .filter_map(mismatch)
        .collect()
}

/// The providerID by which Cluster API finds the Node of a KubevirtMachine.
pub fn expected_id(machine: &Machine) -> String {
    if machine.facts.provider_id.is_empty() {
        format!("{PROVIDER_PREFIX}{}", machine.meta.name)
    } else {
        machine.facts.provider_id.clone()
    }
}

impl Mismatch {
    /// The tenant controls the ID, so it must be well-formed and belong to no other machine.
    pub fn is_repairable(&self, kubevirt_machines: &[Arc<Machine>]) -> bool {
        let id = &self.node_id;
        id.len() <= MAX_PROVIDER_ID
            && id.contains("://")
            && id.bytes().all(|byte| byte.is_ascii_graphic())
            && kubevirt_machines.iter().all(|other| expected_id(other) != *id)
    }

    pub fn message(&self, repaired: bool) -> String {
        let prevention = match self.node_id.split_once("://") {
            Some(("k3s", _)) => "start k3s with --disable-cloud-controller",
            Some(("rke2", _)) => {
                "add cloudController to spec.serverConfig.disableComponents.kubernetesComponents of the RKE2ControlPlane"
            }
            _ => "turn off the cloud controller or the kubelet's --provider-id that sets it",
        };
        let outcome = if repaired {
            "The Node's ID was copied to the KubevirtMachine."
        } else {
            "The Machine will stay Provisioned. To repair it, set infralb.io/repair-provider-id: \"true\" on the KubevirtCluster."
        };
        format!(
            "The Node {} has the providerID {}, but the Machine {} expects {}. {outcome} To prevent this, {prevention}.",
            self.node,
            quote(&self.node_id),
            self.machine.meta.name,
            quote(&expected_id(&self.kubevirt_machine)),
        )
    }
}

/// The message about Nodes that are still uninitialized after `grace`, and the time until the next
/// Node's grace period ends. `is_ours` says whether infralb is to initialize them.
pub fn uninitialized(
    nodes: &[Arc<Node>],
    is_ours: bool,
    grace: Duration,
    now: Timestamp,
) -> (Option<String>, Option<Duration>) {
    let left = |node: &Node| {
        let age = Duration::try_from(now.duration_since(node.facts.uninitialized_since?))
            .unwrap_or_default();
        Some(grace.saturating_sub(age))
    };
    let stuck: Vec<_> = nodes
        .iter()
        .filter(|node| left(node) == Some(Duration::ZERO))
        .map(|node| quote(&node.meta.name))
        .collect();
    let remedy = if is_ours {
        "Its Events and `infralb status` say why."
    } else {
        "Set infralb.io/tenant-nodes: \"true\" on the KubevirtCluster, or remove cloud-provider=external from the kubelet's arguments."
    };
    let message = (!stuck.is_empty()).then(|| {
        format!(
            "The Node {} still has the taint {UNINITIALIZED}, so no pod runs on it. {remedy}",
            some_of(&stuck)
        )
    });
    (message, nodes.iter().filter_map(|node| left(node)).filter(|left| !left.is_zero()).min())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tainted_node_is_reported_only_once_it_has_had_time() {
        let taint = json!({"key": UNINITIALIZED, "effect": "NoSchedule"});
        let node = json!({"metadata": {"name": "vm-1", "creationTimestamp": "2026-01-01T00:00:00Z"}, "spec": {"taints": [taint]}});
        let nodes = [serde_json::from_value(node).unwrap()];
        assert_eq!(
            uninitialized(
                &nodes,
                false,
                Duration::from_mins(2),
                "2026-01-01T00:01:30Z".parse().unwrap()
            ),
            (None, Some(Duration::from_secs(30)))
        );
        let (message, next) = uninitialized(
            &nodes,
            false,
            Duration::from_mins(2),
            "2026-01-01T00:02:00Z".parse().unwrap(),
        );
        assert!(message.unwrap().contains("vm-1") && next.is_none());
    }
}
