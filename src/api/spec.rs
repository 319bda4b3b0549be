//! Checks a `LoadBalancerSpec`.

use std::collections::HashSet;

use super::{check::Check, v1};
use crate::model::{
    GatewayRef, IpFamily, IpFamilyPolicy, KEY_PREFIX, Labels, Port, Protocol, ServiceType, Spec,
    VmBackends, Web, annotations::may_restrict, name, text::quote,
};

/// More than Kubernetes' default range of node ports holds.
const MAX_PORTS: usize = 3_000;
const MAX_SOURCE_RANGES: usize = 1_000;
const MAX_ALLOWED_EDITS: usize = 100;
const MAX_VMS: usize = 1_000;

impl Check {
    pub fn spec(&mut self, spec: v1::LoadBalancerSpec) -> Spec {
        let selector = self.labels("spec.selector", spec.selector);
        let (selector, vm_backends) = match spec.vm_backends {
            Some(backends) => (Labels::new(), Some(self.vm_backends(backends, selector))),
            None => (selector, None),
        };
        let ip = Some(spec.load_balancer_ip).filter(|ip| !ip.is_empty());
        let ranges = self.at_most("spec.source_ranges", spec.source_ranges, MAX_SOURCE_RANGES);
        let families = self.at_most("spec.ip_families", spec.ip_families, 2);
        if families.contains(&0) || (families.len() == 2 && families[0] == families[1]) {
            self.bad("spec.ip_families", "must name IPv4, IPv6, or each of them once");
        }
        let spec = Spec {
            service_type: self.choice("spec.type", spec.r#type),
            ports: self.ports(spec.ports),
            selector,
            labels: self.labels("spec.labels", spec.labels),
            annotations: self.map("spec.annotations", spec.annotations),
            class: self.optional("spec.load_balancer_class", spec.load_balancer_class, name::KEY),
            load_balancer_ip: ip
                .and_then(|ip| self.parsed("spec.load_balancer_ip", &ip, "an IP address")),
            source_ranges: (ranges.iter().enumerate())
                .filter_map(|(i, range)| {
                    self.parsed(
                        format_args!("spec.source_ranges[{i}]"),
                        range,
                        "a CIDR, such as 192.0.2.0/24",
                    )
                })
                .collect(),
            traffic_policy: self
                .choice("spec.external_traffic_policy", spec.external_traffic_policy),
            ip_families: families
                .into_iter()
                .filter_map(|family| self.choice("spec.ip_families", family))
                .collect(),
            ip_family_policy: self.choice("spec.ip_family_policy", spec.ip_family_policy),
            client_ip_affinity: spec.client_ip_affinity,
            client_ip_affinity_seconds: match spec.client_ip_affinity_seconds {
                0 => None,
                seconds @ 1..=86_400 => seconds.try_into().ok(),
                seconds => {
                    self.bad(
                        "spec.client_ip_affinity_seconds",
                        format!("{seconds} must be from 1 to 86400"),
                    );
                    None
                }
            },
            allocate_node_ports: spec.allocate_node_ports,
            advertise_host: self.optional("spec.advertise_host", spec.advertise_host, name::HOST),
            vm_backends,
            gateway: self.gateway("spec.gateway", &spec.gateway),
            gateway_host_prefix: self.optional(
                "spec.gateway_host_prefix",
                spec.gateway_host_prefix,
                name::OBJECT_NAME,
            ),
            gateway_hostnames: self.hostnames("spec.gateway_hostnames", spec.gateway_hostnames),
            address_policy: self
                .choice("spec.address_policy", spec.address_policy)
                .unwrap_or_default(),
            revision: self.optional("spec.revision", spec.revision, name::WORD),
            allowed_edits: self.allowed_edits("spec.allowed_edits", spec.allowed_edits),
        };
        if spec.ip_families.len() > 1 && spec.ip_family_policy == Some(IpFamilyPolicy::SingleStack)
        {
            self.bad("spec.ip_family_policy", "cannot be SINGLE_STACK with two ip_families");
        }
        if spec.client_ip_affinity_seconds.is_some() && !spec.client_ip_affinity {
            self.bad("spec.client_ip_affinity_seconds", "needs client_ip_affinity");
        }
        self.keys(&spec);
        if spec.gateway.is_some() {
            self.fits_gateway(&spec);
        } else {
            self.fits_type(&spec);
        }
        if !spec.gateway_hostnames.is_empty() {
            self.fits_hostnames(&spec);
        }
        spec
    }

    pub fn gateway(&mut self, field: &str, text: &str) -> Option<GatewayRef> {
        if text.is_empty() { None } else { self.parsed(field, text, GatewayRef::EXPECTED) }
    }

    fn fits_gateway(&mut self, spec: &Spec) {
        const NO_ADDRESS: &str = "the Service has no address or node port of its own there";
        const PROXIED: &str = "the Service sees the gateway in place of its clients";
        let has_other_type = spec.service_type.is_some_and(|asked| asked != ServiceType::ClusterIP);
        let advertises_ip = spec.advertise_host.as_deref().and_then(IpFamily::of).is_some();
        let mut refuse = |field: &str, is_set: bool, why: &str| {
            if is_set {
                self.bad(field, format!("cannot go with a gateway, since {why}"));
            }
        };
        refuse("spec.type", has_other_type, "the Service has type ClusterIP there");
        refuse("spec.load_balancer_class", spec.class.is_some(), NO_ADDRESS);
        refuse("spec.load_balancer_ip", spec.load_balancer_ip.is_some(), NO_ADDRESS);
        refuse("spec.allocate_node_ports", spec.allocate_node_ports == Some(true), NO_ADDRESS);
        refuse("spec.source_ranges", !spec.source_ranges.is_empty(), PROXIED);
        refuse("spec.external_traffic_policy", spec.traffic_policy.is_some(), PROXIED);
        refuse("spec.client_ip_affinity", spec.client_ip_affinity, PROXIED);
        refuse("spec.advertise_host", advertises_ip, "it is an IP, and a gateway routes by name");
        for (i, port) in spec.ports.iter().enumerate() {
            let why =
                format!("port {} is {}, and a route carries only TCP", port.number, port.protocol);
            refuse(&format!("spec.ports[{i}].protocol"), port.protocol != Protocol::Tcp, &why);
            refuse(&format!("spec.ports[{i}].node_port"), port.node.is_some(), NO_ADDRESS);
        }
        // Gateway API allows at most 64 listeners on a Gateway.
        refuse("spec.ports", spec.ports.len() > 64, "it has more than 64 ports");
    }

    fn hostnames(&mut self, field: &str, names: Vec<String>) -> Vec<String> {
        let names = self.at_most(field, names, Web::MAX_HOSTNAMES);
        let names: Vec<_> = names.iter().map(|host| name::normalize_host(host)).collect();
        for (i, host) in names.iter().enumerate() {
            self.follows(format_args!("{field}[{i}]"), host, name::ROUTE_HOST);
        }
        names
    }

    fn fits_hostnames(&mut self, spec: &Spec) {
        if spec.gateway.is_none() {
            self.bad("spec.gateway_hostnames", "needs a gateway");
        }
        if spec.advertise_host.is_some() {
            self.bad(
                "spec.advertise_host",
                "cannot go with gateway_hostnames, which are its names",
            );
        }
        for (key, _) in spec.annotations.iter().filter(|(key, value)| may_restrict(key, value)) {
            let why = "can choose an address or who reaches it, and a gateway would ignore it";
            self.bad("spec.annotations", format!("{} {why}", quote(key)));
        }
    }

    fn keys(&mut self, spec: &Spec) {
        for key in spec.annotations.keys() {
            // Kubernetes ignores case when it checks an annotation's key.
            self.follows("spec.annotations", &key.to_ascii_lowercase(), name::KEY);
        }
        for (field, map) in [("spec.labels", &spec.labels), ("spec.annotations", &spec.annotations)]
        {
            for key in map.keys().filter(|key| key.to_ascii_lowercase().starts_with(KEY_PREFIX)) {
                self.bad(field, format!("{} is under {KEY_PREFIX}, which is reserved", quote(key)));
            }
        }
    }

    fn fits_type(&mut self, spec: &Spec) {
        let service_type = spec.service_type.unwrap_or(ServiceType::LoadBalancer);
        let (balanced, exposed) =
            (service_type == ServiceType::LoadBalancer, service_type != ServiceType::ClusterIP);
        for (field, set, allowed) in [
            ("spec.load_balancer_class", spec.class.is_some(), balanced),
            ("spec.load_balancer_ip", spec.load_balancer_ip.is_some(), balanced),
            ("spec.source_ranges", !spec.source_ranges.is_empty(), balanced),
            ("spec.allocate_node_ports", spec.allocate_node_ports.is_some(), balanced),
            ("spec.external_traffic_policy", spec.traffic_policy.is_some(), exposed),
        ] {
            if set && !allowed {
                self.bad(field, format!("does not apply to type {service_type}"));
            }
        }
        for (i, _) in
            spec.ports.iter().enumerate().filter(|(_, port)| port.node.is_some() && !exposed)
        {
            self.bad(format_args!("spec.ports[{i}].node_port"), "does not apply to type ClusterIP");
        }
    }

    fn ports(&mut self, ports: Vec<v1::Port>) -> Vec<Port> {
        if ports.is_empty() {
            self.bad("spec.ports", "needs at least one port");
        }
        let shown_name = |port: &Port| {
            if port.name.is_empty() {
                port.protocol.port_name(port.number)
            } else {
                port.name.clone()
            }
        };
        let mut checked = Vec::new();
        let mut numbers = HashSet::new();
        let mut names = HashSet::new();
        for (i, port) in self.at_most("spec.ports", ports, MAX_PORTS).into_iter().enumerate() {
            let port = Port {
                name: self
                    .optional(format_args!("spec.ports[{i}].name"), port.name, name::DNS_LABEL)
                    .unwrap_or_default(),
                protocol: self
                    .choice(format_args!("spec.ports[{i}].protocol"), port.protocol)
                    .unwrap_or_default(),
                number: self.required_port(format_args!("spec.ports[{i}].port"), port.port),
                target: self.port(format_args!("spec.ports[{i}].target_port"), port.target_port),
                node: self.port(format_args!("spec.ports[{i}].node_port"), port.node_port),
                preferred_node: self.port(
                    format_args!("spec.ports[{i}].preferred_node_port"),
                    port.preferred_node_port,
                ),
                app_protocol: self.optional(
                    format_args!("spec.ports[{i}].app_protocol"),
                    port.app_protocol,
                    name::KEY,
                ),
            };
            if !numbers.insert((port.protocol, port.number)) {
                self.bad(
                    format_args!("spec.ports[{i}].port"),
                    format!("{}/{} is given twice", port.number, port.protocol),
                );
            } else if !names.insert(shown_name(&port)) {
                self.bad(
                    format_args!("spec.ports[{i}].name"),
                    format!("{} is given twice", quote(&shown_name(&port))),
                );
            }
            checked.push(port);
        }
        checked
    }

    fn vm_backends(&mut self, backends: v1::VmBackends, selector: Labels) -> VmBackends {
        if backends.all && (selector.is_empty() || !backends.names.is_empty()) {
            self.bad("spec.vm_backends.all", "needs a selector and no names");
        }
        let names = self.vm_names("spec.vm_backends.names", backends.names);
        let interface = self.optional("spec.vm_backends.interface", backends.interface, name::WORD);
        VmBackends {
            selector,
            names: (!backends.all).then_some(names),
            pod_network: interface.is_none(),
            interface: interface.unwrap_or_else(|| "default".into()),
            terminating: self.vm_names("spec.vm_backends.terminating", backends.terminating),
            last_resort: self.vm_names("spec.vm_backends.last_resort", backends.last_resort),
            group: self.optional("spec.vm_backends.group", backends.group, name::WORD),
        }
    }

    fn allowed_edits(&mut self, field: &str, keys: Vec<String>) -> Vec<String> {
        let keys = self.at_most(field, keys, MAX_ALLOWED_EDITS);
        for (i, key) in keys.iter().enumerate() {
            self.follows(format_args!("{field}[{i}]"), key, name::KEY);
        }
        keys
    }

    fn vm_names(&mut self, field: &str, names: Vec<String>) -> Vec<String> {
        let mut names = self.at_most(field, names, MAX_VMS);
        for (i, vm) in names.iter().enumerate() {
            self.follows(format_args!("{field}[{i}]"), vm, name::OBJECT_NAME);
        }
        names.sort();
        names.dedup();
        names
    }
}

/// Reads a port as people write it: `[NAME=]PORT[:TARGET][/PROTOCOL]`.
pub fn parse_port(text: &str) -> Result<v1::Port, String> {
    let wrong = || {
        format!(
            "{} is not a port such as 9345, konnectivity=8132, 443:6443 or 53/UDP",
            quote(text.trim())
        )
    };
    let number = |digits: &str| {
        digits
            .trim()
            .parse::<std::num::NonZeroU16>()
            .map(|port| port.get().into())
            .map_err(|_| wrong())
    };
    let (name, rest) = text.split_once('=').unwrap_or(("", text));
    let (numbers, protocol) = rest.split_once('/').unwrap_or((rest, "TCP"));
    let (port, target) = numbers.split_once(':').unwrap_or((numbers, numbers));
    Ok(v1::Port {
        name: name.trim().to_ascii_lowercase(),
        protocol: protocol.trim().parse::<Protocol>().map_err(|_| wrong())?.into(),
        port: number(port)?,
        target_port: number(target)?,
        ..v1::Port::default()
    })
}
