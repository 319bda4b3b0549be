//! A cloud provider's decisions about a Node: Node + its VM → patches.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use super::{
    identity::expected_id,
    objects::{CAUSE, Cloud, Machine, Node, NodeAddress, SHUTDOWN, UNINITIALIZED},
    privacy,
    vms::{PROVIDER_PREFIX, Vms},
};
use crate::{
    api::v1,
    model::{same_host, text::quote},
};

const INTERNAL_IP: &str = "InternalIP";

/// The VMs of one cluster. No other VM is known here, so no Node can be told of one.
pub struct Fleet<'a> {
    pub instances: Vec<&'a v1::Instance>,
    /// Whether every namespace that can have a VM has been read.
    pub is_complete: bool,
    pub machines: &'a [Arc<Machine>],
    pub vms: Vms<'a>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The Node's new addresses. They are written first, so that pods never start without them.
    pub addresses: Option<Vec<NodeAddress>>,
    /// A merge patch of the rest.
    pub patch: Option<Value>,
    /// Why the Node keeps the taint [`UNINITIALIZED`].
    pub cause: Option<String>,
}

impl Fleet<'_> {
    pub fn plan(&self, node: &Node) -> Plan {
        let Node { cloud, .. } = node;
        let instance = self.instance_of(node);
        let addresses = instance.map(|instance| addresses(cloud, instance));
        let changed = |addresses: Vec<_>| (addresses != cloud.addresses).then_some(addresses);
        if !cloud.has_taint(UNINITIALIZED) {
            return Plan {
                addresses: addresses.and_then(Result::ok).and_then(changed),
                patch: self.shutdown(node, instance).or_else(|| {
                    cloud
                        .cause
                        .as_ref()
                        .map(|_| json!({"metadata": {"annotations": {CAUSE: null}}}))
                }),
                cause: None,
            };
        }
        let cause = match instance.zip(addresses) {
            Some((instance, Ok(addresses))) => {
                let patch = Some(self.initialization(node, instance));
                return Plan { addresses: changed(addresses), patch, cause: None };
            }
            Some((_, Err(cause))) => cause,
            None if self.is_complete => format!(
                "No VM of this cluster is the Node {}. Name the Node after its VM, or label it node.kubernetes.io/instance-id with the VM's name.",
                quote(&node.meta.name)
            ),
            None => format!(
                "The platform cannot read this cluster's VMs. Its operator finds {}.",
                privacy::CAUSE
            ),
        };
        Plan { cause: Some(cause), ..Plan::default() }
    }

    fn instance_of(&self, node: &Node) -> Option<&v1::Instance> {
        let (name, provider_id) = (&node.meta.name, &node.facts.provider_id);
        let named = |vm: &str| self.instances.iter().copied().find(|instance| instance.name == vm);
        let by_rule = self.vms.of(name, provider_id);
        if provider_id.starts_with(PROVIDER_PREFIX) {
            return named(by_rule);
        }
        if let Some(labelled) = &node.cloud.instance_id {
            return named(labelled);
        }
        let by_hostname = || {
            let mut found =
                self.instances.iter().copied().filter(|instance| {
                    [name.as_str(), by_rule].contains(&instance.hostname.as_str())
                });
            found.next().filter(|_| found.next().is_none())
        };
        named(by_rule).or_else(|| named(name)).or_else(by_hostname)
    }

    fn initialization(&self, node: &Node, instance: &v1::Instance) -> Value {
        let mut patch = json!({
            "metadata": {"annotations": {CAUSE: null}},
            "spec": {"taints": without(&node.cloud, UNINITIALIZED)},
        });
        if node.facts.provider_id.is_empty() {
            // A machine that was repaired expects the ID that its Node had then.
            let machine = self.machines.iter().find(|machine| machine.meta.name == instance.name);
            let id = machine.map(|machine| expected_id(machine));
            patch["spec"]["providerID"] =
                id.unwrap_or_else(|| format!("{PROVIDER_PREFIX}{}", instance.name)).into();
        }
        // Kubernetes' own cloud controllers still set the deprecated keys, and older drivers read them.
        for (key, deprecated, value) in [
            (
                "node.kubernetes.io/instance-type",
                "beta.kubernetes.io/instance-type",
                &instance.instance_type,
            ),
            (
                "topology.kubernetes.io/zone",
                "failure-domain.beta.kubernetes.io/zone",
                &instance.zone,
            ),
            (
                "topology.kubernetes.io/region",
                "failure-domain.beta.kubernetes.io/region",
                &instance.region,
            ),
        ] {
            for key in [key, deprecated].into_iter().filter(|_| !value.is_empty()) {
                patch["metadata"]["labels"][key] = value.as_str().into();
            }
        }
        patch
    }

    /// A Node that is ready is never tainted, whatever is known of its VM.
    fn shutdown(&self, node: &Node, instance: Option<&v1::Instance>) -> Option<Value> {
        let Node { meta, facts, cloud } = node;
        let vm = self.vms.of(&meta.name, &facts.provider_id);
        let has_vm = facts.provider_id.starts_with(PROVIDER_PREFIX)
            || self.machines.iter().any(|machine| machine.meta.name == vm);
        let is_stopped = match instance {
            Some(instance) => instance.stopped,
            // A VM that is switched off has no VMI.
            None if has_vm && (self.is_complete || cloud.is_ready) => true,
            None => return None,
        };
        let is_due = is_stopped && !cloud.is_ready;
        (is_due != cloud.has_taint(SHUTDOWN)).then(|| {
            let mut taints = without(cloud, SHUTDOWN);
            let taint =
                Taint { key: SHUTDOWN.into(), effect: "NoSchedule".into(), ..Taint::default() };
            taints.extend(is_due.then_some(taint));
            json!({"spec": {"taints": taints}})
        })
    }
}

fn without(cloud: &Cloud, key: &str) -> Vec<Taint> {
    cloud.taints.iter().filter(|taint| taint.key != key).cloned().collect()
}

/// The Node's addresses with its VM's as the internal ones, or why the VM has none to give.
fn addresses(cloud: &Cloud, instance: &v1::Instance) -> Result<Vec<NodeAddress>, String> {
    let (held, others): (Vec<_>, Vec<_>) =
        cloud.addresses.iter().partition(|address| address.kind == INTERNAL_IP);
    let mut ips: Vec<&String> = instance.addresses.iter().collect();
    // A VM reports no address while it restarts, or while its guest agent does.
    if ips.is_empty() {
        ips.extend(held.iter().map(|held| &held.address));
    }
    let provided = cloud.provided_ips.as_deref().unwrap_or_default().split(',').map(str::trim);
    let provided = provided.filter(|ip| ip.parse().is_ok_and(|ip: IpAddr| !ip.is_unspecified()));
    let chosen = provided.map(|asked| {
        let mut known = ips.iter().copied().chain(&instance.other_addresses);
        known.find(|ip| same_host(ip, asked)).ok_or_else(|| {
            format!("The kubelet asks for the address {asked}, which the VM {} does not report. Correct its --node-ip.", instance.name)
        })
    });
    let chosen = chosen.collect::<Result<Vec<_>, _>>()?;
    let ips = if chosen.is_empty() { ips } else { chosen };
    if ips.is_empty() {
        return Err(format!(
            "The VM {} reports no address on this cluster's network. Check that its guest agent runs, or ask the platform's operator to check backend-interface.",
            instance.name
        ));
    }
    // An order that differs only in the other addresses' places is no change.
    if ips.iter().copied().eq(held.iter().map(|held| &held.address)) {
        return Ok(cloud.addresses.clone());
    }
    let internal =
        ips.into_iter().map(|ip| NodeAddress { kind: INTERNAL_IP.into(), address: ip.clone() });
    Ok(internal.chain(others.into_iter().cloned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(node: Value, machines: &[Arc<Machine>], is_complete: bool) -> Plan {
        let vm = v1::Instance {
            name: "vm".into(),
            hostname: "host".into(),
            addresses: vec!["10.0.0.1".into(), "fd00::1".into()],
            other_addresses: vec!["172.16.0.1".into()],
            ..Default::default()
        };
        let fleet = Fleet { instances: vec![&vm], is_complete, machines, vms: Vms::new(machines) };
        fleet.plan(&serde_json::from_value(node).unwrap())
    }

    fn waiting(metadata: &Value) -> Value {
        json!({"metadata": metadata, "spec": {"taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]}})
    }

    #[test]
    fn a_node_finds_only_a_vm_of_its_cluster() {
        let labelled = |vm| json!({"name": "vm", "labels": {"node.kubernetes.io/instance-id": vm}});
        for (metadata, is_found) in [
            (json!({"name": "vm"}), true),
            (json!({"name": "vm.example.net"}), true),
            (json!({"name": "host.example.net"}), true),
            (labelled("vm"), true),
            (labelled("neighbour"), false),
            (json!({"name": "neighbour"}), false),
        ] {
            let plan = plan(waiting(&metadata), &[], true);
            assert_eq!(
                (plan.patch.is_some(), plan.cause.is_none()),
                (is_found, is_found),
                "{metadata}"
            );
        }
    }

    #[test]
    fn the_kubelet_chooses_among_the_vms_addresses() {
        for (provided, expected) in [
            ("", "10.0.0.1 fd00::1"),
            ("::", "10.0.0.1 fd00::1"),
            ("fd00:0::1, 10.0.0.1", "fd00::1 10.0.0.1"),
            ("172.16.0.1", "172.16.0.1"),
            ("10.9.9.9", ""),
        ] {
            let annotations = json!({"alpha.kubernetes.io/provided-node-ip": provided});
            let plan = plan(waiting(&json!({"name": "vm", "annotations": annotations})), &[], true);
            let found: Vec<_> = plan.addresses.into_iter().flatten().map(|ip| ip.address).collect();
            assert_eq!((&*found.join(" "), plan.cause.is_some()), (expected, expected.is_empty()));
        }
    }

    #[test]
    fn a_repaired_machine_and_its_node_agree() {
        let machine = json!({"metadata": {"name": "vm"}, "spec": {"providerID": "rke2://vm"}});
        let machines = [serde_json::from_value(machine).unwrap()];
        let mut node = waiting(&json!({"name": "vm"}));
        let id = |node: &Value| {
            plan(node.clone(), &machines, true).patch.unwrap()["spec"]["providerID"].take()
        };
        assert_eq!(id(&node), "rke2://vm");
        node["spec"]["providerID"] = "k3s://vm".into();
        assert_eq!(id(&node), Value::Null);
    }

    #[test]
    fn only_a_vm_that_is_known_to_be_gone_taints_its_node() {
        for (provider_id, ready, is_complete, is_tainted) in [
            ("kubevirt://off", "Unknown", true, true),
            ("kubevirt://off", "Unknown", false, false),
            ("kubevirt://off", "True", true, false),
            ("metal://off", "Unknown", true, false),
        ] {
            let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
            let node = json!({"metadata": {"name": "off"}, "spec": {"providerID": provider_id}, "status": status});
            assert_eq!(
                plan(node, &[], is_complete).patch.is_some(),
                is_tainted,
                "{provider_id} {ready}"
            );
        }
    }
}
