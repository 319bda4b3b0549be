//! The number of Services per owner. List needs it for every item, so it is computed once per cache
//! version.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use crate::{
    infra::objects::service::{OWNER, Service},
    k8s::{Cache, Key, ResourceVersion},
    model::Owner,
};

#[derive(Default)]
pub struct Counts {
    /// The cache that the counts were computed from.
    cache: Weak<Cache<Service>>,
    version: ResourceVersion,
    by_owner: HashMap<String, usize>,
}

impl Counts {
    pub fn of(
        &mut self,
        cache: &Arc<Cache<Service>>,
        owner: &Owner,
        counts: impl Fn(&Service) -> bool,
    ) -> usize {
        if !self.cache.ptr_eq(&Arc::downgrade(cache)) || self.version != cache.version() {
            *self = Self {
                cache: Arc::downgrade(cache),
                version: cache.version(),
                by_owner: HashMap::new(),
            };
            for service in cache.under(&Key::default()) {
                if let Some(owner) = service
                    .meta
                    .annotation(OWNER)
                    .filter(|_| !service.meta.is_deleting() && counts(&service))
                {
                    *self.by_owner.entry(owner.into()).or_default() += 1;
                }
            }
        }
        self.by_owner.get(&owner.to_string()).copied().unwrap_or_default()
    }
}
