//! Which of a tenant's Services get a load balancer. Those that had an address come first.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use super::Serving;
use crate::{
    api::{status::CallError, v1},
    k8s::Key,
    tenant::mapping::infra_name,
};

impl Serving {
    /// The infra Services of the Services that show an address.
    fn running(&self) -> BTreeSet<String> {
        let services = self.services.store.under(&Key::default());
        let running =
            services.iter().filter(|service| self.rules.serves(service) && service.has_address());
        running.map(|service| infra_name(service)).collect()
    }

    /// Whether the infra Service `name` is within the tenant's cap. Call it once the store is live.
    pub(super) fn admit(&self, name: &str) -> bool {
        let mut admitted = self.admitted.lock();
        if self.tenant.is_closed {
            return admitted.contains(name);
        }
        // On the first call, admits the Services that already show an address. Their load balancers
        // may have been deleted while this tenant was not served.
        let returning =
            if self.has_admitted.swap(true, Relaxed) { BTreeSet::new() } else { self.running() };
        self.is_restoring.fetch_or(!returning.is_subset(&admitted), Relaxed);
        for name in returning.into_iter().chain([name.to_owned()]) {
            if admitted.len() < self.rules.max_services {
                admitted.insert(name);
            }
        }
        admitted.contains(name)
    }

    /// Frees a deleted infra Service's slot, and wakes the Services that were over the limit.
    pub(super) fn release(&self, name: &str) {
        let mut admitted = self.admitted.lock();
        let was_full = admitted.len() >= self.rules.max_services;
        if admitted.remove(name) && was_full {
            self.tasks.wake_all();
        }
    }

    /// Whether a Service that shows an address lacks its load balancer, whose share of the server's
    /// quota a new one could take. Checked only if `is_full` or `is_restoring` is set.
    pub(super) async fn has_missing(&self, is_full: bool) -> Result<bool, CallError> {
        if !is_full && !self.is_restoring.load(Relaxed) {
            return Ok(false);
        }
        let mut missing = self.running();
        let request = v1::ListLoadBalancersRequest { backends: false, ..self.tenant.list() };
        let found = |balancer: v1::LoadBalancer| {
            missing.remove(&balancer.service_name);
        };
        self.context.client.list_each(request, found).await?;
        self.is_restoring.fetch_and(!missing.is_empty(), Relaxed);
        Ok(!missing.is_empty())
    }
}
