//! Describes a cluster's VMs for its Nodes: VMI + its host → instance.

use super::vms::routable_ips;
use crate::{
    infra::objects::observed::{Topology, Vmi},
    model::{Instance, MACHINE_NAMESPACE, WatchInstances, has_all, name::WORD},
};

/// Whether `vmi` is one of the owner's. In a namespace that `is_shared` between owners, only CAPK's
/// label can show that.
pub fn belongs(vmi: &Vmi, request: &WatchInstances, is_shared: bool) -> bool {
    let home = vmi.metadata.label(MACHINE_NAMESPACE);
    has_all(&vmi.metadata.labels, &request.selector)
        && home.map_or(!is_shared, |home| home == request.target.owner.namespace)
}

pub fn describe(vmi: &Vmi, interface: Option<&str>, host: Topology) -> Instance {
    let chosen = interface.or(vmi.pod_network()).unwrap_or("default");
    let ips = |is_chosen: bool| {
        let interfaces = vmi.status.interfaces.iter();
        let interfaces = interfaces.filter(|found| (found.name == chosen) == is_chosen);
        interfaces.flat_map(routable_ips).collect()
    };
    Instance {
        name: vmi.metadata.name.clone(),
        hostname: vmi.spec.hostname.clone(),
        is_stopped: ["Succeeded", "Failed"].contains(&vmi.status.phase.as_str()),
        addresses: ips(true),
        other_addresses: ips(false),
        // It becomes a label, and an annotation can hold what a label cannot.
        type_name: vmi.instance_type().filter(|name| (WORD.holds)(name)).unwrap_or_default().into(),
        zone: host.zone,
        region: host.region,
    }
}
