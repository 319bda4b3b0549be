//! Prometheus metrics. Every label's value comes from a fixed set.

use std::{hash::Hash, sync::LazyLock};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub calls: Family<Labels<3>, Counter>,
    pub call_seconds: Family<Labels<1>, Histogram>,
    pub load_balancers: Family<Labels<1>, Gauge>,
    pub load_balancers_by_owner: Family<Labels<2>, Gauge>,
    pub time_to_address: Histogram,
    pub streams: Gauge,
    pub cached_clusters: Gauge,
    pub policy_broken: Gauge,
    pub reconciles: Family<Labels<2>, Counter>,
    pub leader: Gauge,
    pub blocked: Gauge,
    pub infra_clusters: Family<[(&'static str, String); 4], Gauge>,
    pub tenant_services: Family<[(&'static str, String); 1], Gauge>,
    pub orphans: Gauge,
}

impl Metrics {
    fn new() -> Self {
        Self {
            calls: Family::default(),
            call_seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.000_25, 4.0, 9))
            }),
            load_balancers: Family::default(),
            load_balancers_by_owner: Family::default(),
            time_to_address: Histogram::new(exponential_buckets(1.0, 2.0, 12)),
            streams: Gauge::default(),
            cached_clusters: Gauge::default(),
            policy_broken: Gauge::default(),
            reconciles: Family::default(),
            leader: Gauge::default(),
            blocked: Gauge::default(),
            infra_clusters: Family::default(),
            tenant_services: Family::default(),
            orphans: Gauge::default(),
        }
    }

    pub fn of_server(&self) -> Registry {
        let mut registry = Registry::with_prefix("infralb");
        registry.register("calls", "Calls by method, code and reason", self.calls.clone());
        registry.register(
            "call_duration_seconds",
            "Time to a call's first answer, with its wait",
            self.call_seconds.clone(),
        );
        registry.register(
            "load_balancers",
            "Load balancers that this replica watches, by state",
            self.load_balancers.clone(),
        );
        registry.register(
            "load_balancers_by_owner",
            "The same, by their owner's kind",
            self.load_balancers_by_owner.clone(),
        );
        registry.register(
            "time_to_address_seconds",
            "From a Service's creation to its first ingress",
            self.time_to_address.clone(),
        );
        registry.register("streams", "Load balancers that streams follow", self.streams.clone());
        registry.register(
            "cached_clusters",
            "Sets of infra credentials that have a client",
            self.cached_clusters.clone(),
        );
        registry.register(
            "policy_broken",
            "1 while the policy file cannot be loaded, and an earlier one is in force",
            self.policy_broken.clone(),
        );
        registry
    }

    pub fn of_controller(&self) -> Registry {
        let mut registry = Registry::with_prefix("infralb");
        registry.register("reconciles", "Reconciles by kind and result", self.reconciles.clone());
        registry.register(
            "leader",
            "1 while this process acts, 0 while it stands by",
            self.leader.clone(),
        );
        registry.register(
            "blocked",
            "Causes that keep this process from its work; /readyz names them",
            self.blocked.clone(),
        );
        registry.register(
            "clusters",
            "InfraClusters by what their conditions say",
            self.infra_clusters.clone(),
        );
        registry.register(
            "tenant_services",
            "LoadBalancer Services in tenants, by their condition's reason",
            self.tenant_services.clone(),
        );
        registry.register(
            "orphans",
            "Load balancers whose owner no longer exists",
            self.orphans.clone(),
        );
        registry
    }
}

/// Counts one object in a gauge until it is dropped.
pub struct Tally(Gauge);

impl Tally {
    pub fn new<L: Clone + Eq + Hash>(family: &Family<L, Gauge>, labels: &L) -> Self {
        let gauge = family.get_or_create(labels).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.dec();
    }
}
