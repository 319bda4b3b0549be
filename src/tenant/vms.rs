//! The one rule that matches a tenant's Node to its VM, which has its KubevirtMachine's name.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::objects::Machine;

pub const PROVIDER_PREFIX: &str = "kubevirt://";

/// The VMs of one cluster.
pub struct Vms<'a> {
    names: HashSet<&'a str>,
    by_provider_id: HashMap<&'a str, &'a str>,
}

impl<'a> Vms<'a> {
    pub fn new(kubevirt_machines: &'a [Arc<Machine>]) -> Self {
        let named =
            || kubevirt_machines.iter().map(|machine| (machine, machine.meta.name.as_str()));
        let identified = named().filter(|(machine, _)| !machine.facts.provider_id.is_empty());
        Self {
            names: named().map(|(_, name)| name).collect(),
            by_provider_id: identified
                .map(|(machine, name)| (machine.facts.provider_id.as_str(), name))
                .collect(),
        }
    }

    /// The name of a Node's VM. The tenant chose both arguments, so it can be any name at all.
    pub fn of(&self, node: &'a str, provider_id: &'a str) -> &'a str {
        if let Some(name) = provider_id.strip_prefix(PROVIDER_PREFIX) {
            return name;
        }
        if let Some(name) = self.by_provider_id.get(provider_id) {
            return name;
        }
        match node.split_once('.') {
            Some((host, _)) if !self.names.contains(node) => host,
            _ => node,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_finds_its_vm_whatever_it_is_called() {
        let machines = [("w1", "rke2://alice"), ("v1.30-w2", ""), ("w3", "kubevirt://w3")].map(
            |(name, id)| {
                serde_json::from_value(
                    json!({"metadata": {"name": name}, "spec": {"providerID": id}}),
                )
                .unwrap()
            },
        );
        for (node, provider_id, vm) in [
            ("bob", "kubevirt://w3", "w3"),
            ("alice", "rke2://alice", "w1"),
            ("v1.30-w2", "", "v1.30-w2"),
            ("w3.vms.example", "k3s://w3.vms.example", "w3"),
            ("w4", "", "w4"),
        ] {
            assert_eq!(Vms::new(&machines).of(node, provider_id), vm);
        }
    }
}
