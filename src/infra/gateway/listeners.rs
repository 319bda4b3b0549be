//! Which listener of a Gateway a route is on, as Gateway API defines it.

use std::collections::BTreeMap;

use kube::core::{Selector, SelectorExt};

use super::objects::{Gateway, Listener, ListenerSet, Reference};
use crate::model::RouteKind;

/// The namespace of a route.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub namespace: &'a str,
    /// The namespace's labels. If they are unknown, any selector is assumed to match.
    pub labels: Option<&'a BTreeMap<String, String>>,
}

impl<'a> From<&'a str> for Origin<'a> {
    fn from(namespace: &'a str) -> Self {
        Self { namespace, labels: None }
    }
}

/// Which listener receives a connection for a route's hostname and port.
#[derive(Debug, PartialEq)]
pub enum Attachment<'a> {
    On(&'a Listener),
    /// No listener on that port has the host.
    NoListener,
    /// The matching listener terminates TLS.
    Terminated(&'a Listener),
    /// The matching listener allows no such route from that namespace.
    NotAllowed(&'a Listener),
    /// The route's `parentRef` names a listener other than the matching one.
    Elsewhere,
    /// The `ListenerSet` with this namespace and name has a more specific listener.
    Shadowed(&'a str, &'a str),
}

/// `parent` is the route's reference to `gateway`. The connection is for `host` on `port`.
pub fn attachment<'a>(
    gateway: &'a Gateway,
    parent: &Reference,
    origin: Origin,
    host: &str,
    (port, kind): (u16, RouteKind),
) -> Attachment<'a> {
    let protocols: &[&str] = match kind {
        RouteKind::Http => &["HTTP"],
        RouteKind::Tls => &["TLS", "HTTPS"],
    };
    let matches = |listener: &&Listener| {
        listener.port == port
            && protocols.contains(&listener.protocol.as_str())
            && listener.serves(host)
    };
    let specificity = |listener: &Listener| (listener.hostname == host, listener.hostname.len());
    // The most specific hostname wins. Equal ones conflict, which the listeners' status reports.
    let rank = |listener: &&Listener| {
        (
            specificity(listener),
            listener.route_kind().is_some(),
            admits(gateway, listener, origin, kind),
        )
    };
    let listeners = gateway.spec.listeners.iter().filter(matches);
    let Some(listener) = listeners.max_by_key(rank) else { return Attachment::NoListener };
    // Among equals the Gateway's own listener wins.
    let shadows = |set: &ListenerSet| {
        set.spec
            .listeners
            .iter()
            .filter(matches)
            .any(|other| specificity(other) > specificity(listener))
    };
    if let Some(set) = gateway.sets.iter().find(|set| shadows(set)) {
        return Attachment::Shadowed(&set.metadata.namespace, &set.metadata.name);
    }
    if parent.port.is_some_and(|named| named != port)
        || parent.section_name.as_ref().is_some_and(|named| *named != listener.name)
    {
        Attachment::Elsewhere
    } else if listener.route_kind().is_none() {
        Attachment::Terminated(listener)
    } else if admits(gateway, listener, origin, kind) {
        Attachment::On(listener)
    } else {
        Attachment::NotAllowed(listener)
    }
}

fn admits(gateway: &Gateway, listener: &Listener, origin: Origin, kind: RouteKind) -> bool {
    let (kinds, namespaces) = (&listener.allowed_routes.kinds, &listener.allowed_routes.namespaces);
    let is_selected = |labels| {
        Selector::try_from(namespaces.selector.clone())
            .is_ok_and(|selector| selector.matches(labels))
    };
    (kinds.is_empty() || kinds.iter().any(|allowed| allowed.kind == kind.to_string()))
        && match namespaces.from.as_str() {
            "All" => true,
            "Selector" => origin.labels.is_none_or(is_selected),
            _ => origin.namespace == gateway.metadata.namespace,
        }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn listener(
        name: &str,
        port: u16,
        hostname: &str,
        protocol: &str,
        namespaces: &Value,
    ) -> Value {
        let mode = if protocol == "TLS" { "Passthrough" } else { "Terminate" };
        json!({"name": name, "port": port, "hostname": hostname, "protocol": protocol, "tls": {"mode": mode}, "allowedRoutes": {"namespaces": namespaces}})
    }

    #[test]
    fn the_most_specific_listener_on_the_port_decides() {
        let all = json!({"from": "All"});
        let selected =
            |tier| json!({"from": "Selector", "selector": {"matchLabels": {"tier": tier}}});
        let listeners = [
            listener("web", 443, "", "HTTPS", &all),
            listener("wide", 443, "*.k8s.test", "TLS", &all),
            listener("exact", 443, "ui.k8s.test", "HTTPS", &all),
            listener("own", 443, "*.own.k8s.test", "TLS", &json!({})),
            listener("gold", 443, "*.gold.k8s.test", "TLS", &selected("gold")),
            listener("tin", 443, "*.tin.k8s.test", "TLS", &selected("tin")),
            listener("other", 9345, "*.k8s.test", "TLS", &all),
        ];
        let mut gateway: Gateway = serde_json::from_value(
            json!({"metadata": {"namespace": "edge"}, "spec": {"listeners": listeners}}),
        )
        .unwrap();
        let added = [
            listener("one", 443, "taken.k8s.test", "TLS", &all),
            listener("same", 443, "*.k8s.test", "TLS", &all),
        ];
        let set = json!({"metadata": {"name": "set"}, "spec": {"listeners": added}});
        gateway.sets.push(serde_json::from_value(set).unwrap());
        let labels = BTreeMap::from([("tier".to_owned(), "gold".to_owned())]);
        for (parent, host, port, expected) in [
            (json!({}), "a.b.k8s.test", 443, "on wide"),
            (json!({"port": 443}), "a.k8s.test", 443, "on wide"),
            (json!({"port": 9345}), "a.k8s.test", 443, "elsewhere"),
            (json!({"sectionName": "other"}), "a.k8s.test", 443, "elsewhere"),
            (json!({"sectionName": "other"}), "a.k8s.test", 9345, "on other"),
            (json!({}), "ui.k8s.test", 443, "ended by exact"),
            (json!({}), "k8s.test", 443, "ended by web"),
            (json!({}), "a.own.k8s.test", 443, "refused by own"),
            (json!({}), "a.gold.k8s.test", 443, "on gold"),
            (json!({}), "a.tin.k8s.test", 443, "refused by tin"),
            (json!({}), "a.k8s.test", 8132, "none"),
            (json!({}), "taken.k8s.test", 443, "taken by set"),
            (json!({}), "taken.k8s.test", 9345, "on other"),
        ] {
            let origin = Origin { namespace: "vms", labels: Some(&labels) };
            let found = match attachment(
                &gateway,
                &serde_json::from_value(parent).unwrap(),
                origin,
                host,
                (port, RouteKind::Tls),
            ) {
                Attachment::On(listener) => format!("on {}", listener.name),
                Attachment::Terminated(listener) => format!("ended by {}", listener.name),
                Attachment::NotAllowed(listener) => format!("refused by {}", listener.name),
                Attachment::Elsewhere => "elsewhere".into(),
                Attachment::NoListener => "none".into(),
                Attachment::Shadowed(_, set) => format!("taken by {set}"),
            };
            assert_eq!(found, expected, "{host}:{port}");
        }
    }
}
