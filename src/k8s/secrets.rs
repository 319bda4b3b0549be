//! Reads Secrets, and knows without a request whether one has changed since.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::ByteString;
use serde::Deserialize;
use tokio::sync::Notify;

use super::{
    Api, Cache, Failure, Key, Kind, Meta, Reach, Record, ResourceVersion, Scoped, Signals, Source,
    Stamp, Subscription,
};
use crate::model::SecretRef;

#[derive(Deserialize)]
struct Namespace {
    metadata: Meta,
}

#[derive(Deserialize)]
pub struct Secret {
    pub metadata: Meta,
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl Secret {
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.data.get(key).map(|value| value.0.as_slice())
    }

    pub fn keys(&self) -> Vec<&str> {
        self.data.keys().map(String::as_str).collect()
    }
}

/// Watches only names and versions, so the content of a Secret is read only when it is named.
pub struct Secrets {
    api: Api,
    stamps: Scoped<Stamp>,
    signals: Signals,
}

impl Secrets {
    pub fn new(api: &Api) -> Self {
        let signals = Signals::default();
        let source = |namespace: &str| Source::new(Kind::SECRET, namespace).only_metadata();
        let stamps =
            Scoped::new(api, Reach::Widest, source, &signals, |_, stamp: &Stamp| Some(stamp.key()));
        Self { api: api.clone(), stamps, signals }
    }

    pub async fn read(&self, secret: &SecretRef) -> Result<Option<Secret>, Failure> {
        self.api.get(&Kind::SECRET.one(&secret.namespace, &secret.name)).await
    }

    /// Whether the namespace of `secret` is being deleted. False where that may not be read.
    pub async fn goes_with_namespace(&self, secret: &SecretRef) -> Result<bool, Failure> {
        match self.api.get::<Namespace>(&Kind::NAMESPACE.one("", &secret.namespace)).await {
            Err(failure) if failure.is_forbidden() => Ok(false),
            namespace => Ok(namespace?.is_some_and(|namespace| namespace.metadata.is_deleting())),
        }
    }

    /// Whether a copy at `version` is known to be the newest.
    pub async fn is_current(&self, secret: &SecretRef, version: ResourceVersion) -> bool {
        let stamp = self.watch(secret).await.ok().and_then(|cache| cache.get(&key(secret)));
        stamp.is_some_and(|stamp| stamp.version() == version)
    }

    /// The watch that covers `secret`.
    pub async fn watch(&self, secret: &SecretRef) -> Result<Arc<Cache<Stamp>>, Failure> {
        self.stamps.cache(&secret.namespace).await
    }

    pub fn subscribe(&self, secret: &SecretRef, wakeup: &Arc<Notify>) -> Subscription {
        self.signals.subscribe(key(secret), wakeup)
    }

    pub fn is_awaited(&self, secret: &Key) -> bool {
        self.signals.any_under(secret)
    }

    pub fn sweep(&self) {
        self.stamps.sweep();
    }
}

fn key(secret: &SecretRef) -> Key {
    Key::new(&secret.namespace, &secret.name)
}
