//! What the rows alone cannot show: whether the controllers run, and which Secrets were not searched.

use std::collections::HashSet;

use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp},
};
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    api::v1,
    controller,
    k8s::{Api, Failure, Kind, Meta, Source},
    model::text::some_of,
    reconcile::lease_in,
    tenant,
};

/// Four lease durations, so that a restart or slight clock skew raises no alarm.
const STALE_AFTER: SignedDuration = SignedDuration::from_mins(1);

/// A Secret without its values.
#[derive(Deserialize)]
struct SecretKeys {
    metadata: Meta,
    #[serde(default)]
    data: Keys,
}

#[derive(Default, Deserialize)]
struct Keys {
    kubeconfig: Option<IgnoredAny>,
}

pub struct Coverage {
    leases: Result<Vec<Lease>, Failure>,
    secrets: Result<Vec<SecretKeys>, Failure>,
}

impl Coverage {
    /// `namespace` is empty for all.
    pub async fn read(api: &Api, namespace: &str) -> Self {
        let leases = Source::new(Kind::LEASE, "").fields("metadata.namespace!=kube-node-lease");
        // Cluster API's own Secrets have another type.
        let secrets = Source::new(Kind::SECRET, namespace).fields("type=Opaque");
        let (leases, secrets) = tokio::join!(api.list(&leases), api.list(&secrets));
        let is_ours = |lease: &Lease| {
            let name = lease.metadata.name.as_deref().unwrap_or_default();
            [controller::NAME, tenant::NAME].iter().any(|ours| name.starts_with(ours))
        };
        let leases = leases.map(|leases: Vec<_>| leases.into_iter().filter(is_ours).collect());
        Self { leases, secrets }
    }

    /// Whether `controller` runs for `namespace`. `None` where no Lease says, as without leader election.
    pub fn runs(&self, controller: &str, namespace: &str, now: Timestamp) -> Option<bool> {
        let names = [controller.to_owned(), lease_in(controller, namespace)];
        let leases = self.leases.iter().flatten();
        let its_own = leases
            .filter(|lease| lease.metadata.name.as_ref().is_some_and(|name| names.contains(name)));
        let renewed = |lease: &Lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0);
        its_own
            .map(|lease| renewed(lease).is_some_and(|time| now.duration_since(time) < STALE_AFTER))
            .max()
    }

    /// What was not looked into, in sentences. `searched` are the Secrets that were.
    pub fn unchecked(&self, searched: impl Iterator<Item = v1::SecretRef>) -> Vec<String> {
        let mut sentences = Vec::new();
        if let Err(failure) = &self.leases {
            sentences.push(format!(
                "Whether infralb's controllers run, since their Leases cannot be listed: {failure}"
            ));
        }
        let searched: HashSet<_> =
            searched.map(|secret| format!("{}/{}", secret.namespace, secret.name)).collect();
        let secrets =
            self.secrets.iter().flatten().filter(|secret| secret.data.kubeconfig.is_some());
        let unnamed: Vec<_> = secrets
            .map(|secret| secret.metadata.key().to_string())
            .filter(|name| !searched.contains(name))
            .collect();
        match &self.secrets {
            Err(failure) => sentences.push(format!("Orphans behind Secrets that no cluster names, since Secrets cannot be listed: {failure}")),
            // They may be another program's, so they are not used unasked.
            Ok(_) if !unnamed.is_empty() => sentences.push(format!("Orphans behind these kubeconfig Secrets, which no cluster names: {}. Give --secret to search them.", some_of(&unnamed))),
            Ok(_) => {}
        }
        sentences
    }
}
