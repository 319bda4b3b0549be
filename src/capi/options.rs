//! The options, which are annotations under `infralb.io/`.

use std::{net::IpAddr, num::NonZeroU16, str::FromStr};

use ipnet::IpNet;

use crate::{
    api::{parse_port, v1},
    k8s::Meta,
    model::{
        GatewayRef, IpFamily, IpFamilyPolicy, KEY_PREFIX, TrafficPolicy,
        name::{self, Rule},
        text::quote,
    },
};

/// Holds the API's `placement`, which only the server reads.
pub const PLACEMENT: &str = "infralb.io/placement";
pub const TENANT_PLACEMENT: &str = "infralb.io/tenant-placement";

pub const EXISTING_SERVICE: &str = "infralb.io/existing-service";
pub const GATEWAY: &str = "infralb.io/gateway";
pub const HAND_BACK: &str = "infralb.io/hand-back";
pub const DRY_RUN: &str = "infralb.io/dry-run";
pub const ABANDON: &str = "infralb.io/abandon";
pub const DELETE_NAMESPACE: &str = "infralb.io/delete-namespace";
pub const TENANT_SERVICES: &str = "infralb.io/tenant-services";
pub const TENANT_GATEWAY: &str = "infralb.io/tenant-gateway";
pub const TENANT_NODES: &str = "infralb.io/tenant-nodes";
pub const REPAIR_PROVIDER_ID: &str = "infralb.io/repair-provider-id";
pub const RECLAIM: &str = "infralb.io/reclaim";
pub const BACKEND_INTERFACE: &str = "infralb.io/backend-interface";

/// The options that the tenant controller acts on.
pub const TENANT_SWITCHES: [&str; 3] = [TENANT_SERVICES, TENANT_NODES, REPAIR_PROVIDER_ID];

#[derive(Debug, Default)]
pub struct Options {
    pub existing_service: Option<String>,
    pub port: Option<NonZeroU16>,
    /// `None` leaves the choice to the control plane's kind.
    pub extra_ports: Option<Vec<v1::Port>>,
    /// The options that map directly to fields of the API's spec.
    pub spec: v1::LoadBalancerSpec,
}

/// Reads an option that is true or false.
pub fn switch(object: &Meta, key: &str) -> Result<bool, String> {
    match object.annotation(key).unwrap_or_default().trim() {
        "" => Ok(false),
        value => parsed(&value.to_ascii_lowercase(), "\"true\" or \"false\""),
    }
}

/// Whether a boolean option is true. An invalid value counts as false.
pub fn is_on(object: &Meta, key: &str) -> bool {
    switch(object, key) == Ok(true)
}

/// The Gateway that the tenant's Services may be behind.
pub fn tenant_gateway(object: &Meta) -> Result<Option<GatewayRef>, String> {
    let value = object.annotation(TENANT_GATEWAY).filter(|value| !value.trim().is_empty());
    value.map(|value| parsed(value, GatewayRef::EXPECTED)).transpose()
}

/// A message for each option of the tenant controller that has an invalid value.
pub fn invalid_tenant_options(object: &Meta) -> impl Iterator<Item = String> {
    let switches = TENANT_SWITCHES.into_iter().map(|key| (key, switch(object, key).err()));
    let problems = switches.chain([(TENANT_GATEWAY, tenant_gateway(object).err())]);
    problems.filter_map(|(key, problem)| {
        Some(format!("{key} counts as off: {}. Correct that.", problem?))
    })
}

/// The annotation or field of the object that sets `field` of the API's request.
pub fn source_of(field: &str) -> Option<String> {
    match field {
        "placement" => return Some(PLACEMENT.into()),
        "endpoint_in_use" => return Some("spec.controlPlaneEndpoint".into()),
        _ => {}
    }
    match field.strip_prefix("spec.")?.split(['[', '.']).next()? {
        "type" | "labels" | "annotations" => Some("spec.controlPlaneServiceTemplate".into()),
        "allowed_edits" => Some("infralb.io/allow-edits".into()),
        "ports" => Some("infralb.io/port, infralb.io/extra-ports".into()),
        name => {
            let option = name.replace('_', "-");
            VALUED.contains(&option.as_str()).then(|| format!("{KEY_PREFIX}{option}"))
        }
    }
}

fn parsed<T: FromStr>(value: &str, expected: &str) -> Result<T, String> {
    value.trim().parse().map_err(|_| format!("{} is not {expected}", quote(value.trim())))
}

fn following(value: &str, rule: Rule) -> Result<String, String> {
    let value = value.trim();
    (rule.holds)(value)
        .then(|| value.to_owned())
        .ok_or_else(|| format!("{} must be {}", quote(value), rule.expected))
}

fn list<T>(value: &str, item: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    value.split([',', '\n']).filter(|part| !part.trim().is_empty()).map(item).collect()
}

impl Options {
    /// The error names every annotation that is wrong.
    pub fn of(object: &Meta) -> Result<Self, String> {
        let mut options = Self::default();
        let ours = object
            .annotations
            .iter()
            .filter(|(key, _)| key.to_ascii_lowercase().starts_with(KEY_PREFIX));
        let mut problems: Vec<_> = ours
            .filter_map(|(key, value)| {
                options.read(object, key, value).err().map(|problem| format!("{key}: {problem}"))
            })
            .collect();
        let shapes_service = options.port.is_some()
            || options.extra_ports.is_some()
            || options.spec != v1::LoadBalancerSpec::default();
        if options.existing_service.is_some() && shapes_service {
            problems.push("infralb.io/existing-service: that Service is never written, so no option that shapes a Service can go with it".into());
        }
        if problems.is_empty() { Ok(options) } else { Err(problems.join("; ")) }
    }

    fn read(&mut self, object: &Meta, key: &str, value: &str) -> Result<(), String> {
        let spec = &mut self.spec;
        match key {
            _ if SWITCHES.contains(&key) => drop(switch(object, key)?),
            PLACEMENT | TENANT_PLACEMENT => {}
            "infralb.io/extra-ports" => self.extra_ports = Some(list(value, parse_port)?),
            // A template's variable that was left empty means that the option is not set.
            _ if value.trim().is_empty()
                && VALUED.iter().any(|name| key.strip_prefix(KEY_PREFIX) == Some(name)) => {}
            EXISTING_SERVICE => {
                self.existing_service = Some(following(value, name::DNS_LABEL)?);
            }
            TENANT_GATEWAY => drop(tenant_gateway(object)?),
            BACKEND_INTERFACE => drop(following(value, name::WORD)?),
            "infralb.io/allocate-node-ports" => {
                spec.allocate_node_ports = Some(switch(object, key)?);
            }
            "infralb.io/port" => self.port = Some(parsed(value, "a port from 1 to 65535")?),
            "infralb.io/advertise-host" => spec.advertise_host = following(value, name::HOST)?,
            GATEWAY => {
                spec.gateway = parsed::<GatewayRef>(value, GatewayRef::EXPECTED)?.to_string();
            }
            "infralb.io/load-balancer-class" => {
                spec.load_balancer_class = following(value, name::KEY)?;
            }
            "infralb.io/load-balancer-ip" => {
                spec.load_balancer_ip = parsed::<IpAddr>(value, "an IP address")?.to_string();
            }
            "infralb.io/allow-edits" => {
                spec.allowed_edits = list(value, |key| following(key, name::KEY))?;
            }
            "infralb.io/source-ranges" => {
                spec.source_ranges = list(value, |range| {
                    Ok(parsed::<IpNet>(range, "a CIDR such as 192.0.2.0/24")?.to_string())
                })?;
            }
            "infralb.io/ip-families" => {
                spec.ip_families =
                    list(value, |family| Ok(parsed::<IpFamily>(family, "IPv4 or IPv6")?.into()))?;
            }
            "infralb.io/ip-family-policy" => {
                spec.ip_family_policy = parsed::<IpFamilyPolicy>(
                    value,
                    "SingleStack, PreferDualStack or RequireDualStack",
                )?
                .into();
            }
            "infralb.io/external-traffic-policy" => {
                spec.external_traffic_policy =
                    parsed::<TrafficPolicy>(value, "Cluster or Local")?.into();
            }
            _ => return Err(format!("there is no such option{}", suggestion(key))),
        }
        Ok(())
    }
}

const SWITCHES: [&str; 8] = [
    HAND_BACK,
    DRY_RUN,
    ABANDON,
    DELETE_NAMESPACE,
    TENANT_SERVICES,
    TENANT_NODES,
    REPAIR_PROVIDER_ID,
    RECLAIM,
];

const VALUED: [&str; 15] = [
    "allow-edits",
    "gateway",
    "tenant-gateway",
    "existing-service",
    "port",
    "extra-ports",
    "advertise-host",
    "load-balancer-class",
    "load-balancer-ip",
    "source-ranges",
    "ip-families",
    "ip-family-policy",
    "external-traffic-policy",
    "allocate-node-ports",
    "backend-interface",
];

fn suggestion(key: &str) -> String {
    let known = VALUED
        .map(|name| format!("{KEY_PREFIX}{name}"))
        .into_iter()
        .chain(SWITCHES.map(String::from));
    let nearest = known
        .map(|known| (strsim::damerau_levenshtein(&known, &key.to_ascii_lowercase()), known))
        .min();
    nearest
        .filter(|(distance, _)| *distance <= 3)
        .map(|(_, known)| format!(" (did you mean {known}?)"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(pairs: &[(&str, &str)]) -> Result<Options, String> {
        let annotations = pairs
            .iter()
            .map(|(key, value)| (format!("{KEY_PREFIX}{key}"), (*value).to_owned()))
            .collect();
        Options::of(&Meta { annotations, ..Meta::default() })
    }

    #[test]
    fn case_and_spacing_in_a_value_do_not_matter() {
        let clean = [
            ("port", "443"),
            ("extra-ports", "9345,konnectivity=8132,53/UDP"),
            ("ip-families", "IPv6,IPv4"),
            ("external-traffic-policy", "Local"),
            ("allocate-node-ports", "false"),
        ];
        let typed = [
            ("port", " 443\n"),
            ("extra-ports", "9345 ,\r\n Konnectivity = 8132\n53 / udp,"),
            ("ip-families", "ipv6, IPV4"),
            ("external-traffic-policy", "local "),
            ("allocate-node-ports", " False"),
            ("backend-interface", " "),
            ("advertise-host", ""),
            ("abandon", " False"),
            ("delete-namespace", ""),
        ];
        assert_eq!(
            format!("{:?}", options(&typed).unwrap()),
            format!("{:?}", options(&clean).unwrap())
        );
    }

    #[test]
    fn every_mistake_is_named() {
        let error = options(&[
            ("extra-port", "1"),
            ("port", "0"),
            ("source-ranges", "10.0.0.1"),
            ("hand-back", "yes"),
        ])
        .unwrap_err();
        for words in [
            "did you mean infralb.io/extra-ports",
            "infralb.io/port: \"0\"",
            "\"10.0.0.1\" is not a CIDR",
            "infralb.io/hand-back: \"yes\"",
        ] {
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn every_listed_option_is_read_and_in_the_manual() {
        for name in VALUED {
            assert!(include_str!("../../docs/options.md").contains(&format!("`{name}`")), "{name}");
            assert!(!options(&[(name, "?")]).unwrap_err().contains("no such option"), "{name}");
        }
    }
}
