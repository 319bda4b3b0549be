//! What a caller stores for the server: the memory that has to outlive a Service.
//!
//! Its JSON is a stored format, and only this module reads or writes it. It is a superset of what
//! formats 1 and 2 stored in both annotations and in the Go package's record, so those read as
//! placements without an owner. A caller can forge one: all that comes out of it is checked, and
//! goes through the policy like a request.

mod last_run;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::{RawValue, to_raw_value};

pub use self::last_run::LastRun;
use super::management::Claim;
use crate::{
    infra::objects::service::Service,
    model::{
        Address, AddressKind, CreateToken, Endpoint, Ensure, Error, InfraId, IpFamily, Owner,
        Place, Reason, Result, Target, hash, name,
        text::{quote, relay},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    #[serde(skip_serializing_if = "String::is_empty")]
    owner: String,
    /// The name in requests. Empty in a placement for all of an owner's load balancers.
    name: String,
    service: String,
    namespace: String,
    #[serde(skip_serializing_if = "Option::is_none", rename = "management")]
    pub claim: Option<Claim>,
    /// Set once the Service has been seen. Until then the ref can move it.
    #[serde(skip_serializing_if = "Option::is_none", alias = "infraID")]
    pub infra: Option<InfraId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create_token: Option<CreateToken>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "stored_address")]
    pub published: Option<Address>,
    /// Whether the Service is the user's own, and is only read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub existing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_run: Option<LastRunJson>,
}

/// A [`LastRun`] that is decoded only when its Service is missing. Most calls just carry it along.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct LastRunJson(Arc<RawValue>);

impl PartialEq for LastRunJson {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

/// The Go package stored an address's kind as its number in the API.
fn stored_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Address>, D::Error> {
    use AddressKind::{Advertised, ClusterIP, Gateway, Ingress, Node};
    let mut address = serde_json::Value::deserialize(deserializer)?;
    if let Some(number) = address["kind"].as_u64() {
        let kinds = (1..).zip([Advertised, Ingress, Node, ClusterIP, Gateway]);
        let kind = kinds.into_iter().find(|(known, _)| *known == number).map(|(_, kind)| kind);
        address["kind"] = serde_json::json!(kind);
    }
    Option::deserialize(address).map_err(serde::de::Error::custom)
}

impl Placement {
    /// One that was issued for another owner, as in a copied manifest, reads as empty. `in_use` is
    /// the caller's endpoint, which must not have been copied along.
    pub fn read(text: &str, owner: &Owner, in_use: Option<&Endpoint>) -> Result<Self> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let placement: Self = serde_json::from_str(text).map_err(|error| damaged(&error))?;
        if placement.owner.is_empty() || owner.is(&placement.owner) {
            let invalid_reason = placement.invalid_reason();
            return invalid_reason
                .map_or(Ok(placement), |invalid_reason| Err(damaged(&invalid_reason)));
        }
        placement.discard(owner, in_use)
    }

    /// Replaces another owner's placement with an empty one. Fails if its endpoint was copied too.
    pub fn discard(&self, owner: &Owner, in_use: Option<&Endpoint>) -> Result<Self> {
        let Some(endpoint) =
            in_use.filter(|endpoint| !self.existing && self.has_published(endpoint))
        else {
            return Ok(Self::default());
        };
        let original = quote(if self.owner.is_empty() { &self.name } else { &self.owner });
        let message = format!(
            "the endpoint {endpoint} is that of {original}, whose placement was copied along with it, so nothing was made. Clear the endpoint, and {owner} gets one of its own."
        );
        Err(Reason::InvalidField.error(message).about("endpoint_in_use", "is another owner's"))
    }

    /// Why this placement cannot be one that the server wrote.
    fn invalid_reason(&self) -> Option<&'static str> {
        let fits = |text: &str, rule: name::Rule| text.is_empty() || (rule.holds)(text);
        let host = self.published.as_ref().map(|published| &published.endpoint.host);
        if !fits(&self.name, name::OBJECT_NAME) || !fits(&self.namespace, name::DNS_LABEL) {
            Some("it names no Service")
        } else if host.is_some_and(|host| !(name::HOST.holds)(host)) {
            Some("its address is no host")
        } else if self.create_token.is_some_and(|token| !token.is_plausible(Timestamp::now())) {
            Some("it was issued in the future, so a server's clock is wrong")
        } else {
            None
        }
    }

    pub fn write(&self) -> String {
        serde_json::to_string(self).expect("it has only string keys")
    }

    fn has_published(&self, endpoint: &Endpoint) -> bool {
        self.published.as_ref().is_some_and(|published| published.endpoint.is(endpoint))
    }

    /// Whether it names no place yet.
    pub fn is_empty(&self) -> bool {
        self.namespace.is_empty()
    }

    /// Whether its Service has been seen, which fixes its place.
    pub fn is_bound(&self) -> bool {
        self.infra.is_some() || self.published.is_some()
    }

    /// `asked`, with this placement's name and namespace.
    pub fn target(&self, asked: &Target) -> Target {
        let mut target = asked.clone();
        // The user's own Service is the one that the ref names.
        if !self.name.is_empty() && !self.existing {
            target.name.clone_from(&self.name);
        }
        if !self.is_empty() && (self.is_bound() || !self.existing) {
            target.namespace = Some(self.namespace.clone());
        }
        target
    }

    /// Whether it is of format 1 or 2, which name no owner, and `service` shows it to be another's.
    pub fn is_copied(
        &self,
        asked: &Target,
        service: Option<&Service>,
        in_use: Option<&Endpoint>,
    ) -> bool {
        if !self.owner.is_empty()
            || self.existing
            || (self.name.is_empty() && self.published.is_none())
        {
            return false;
        }
        let is_renamed = !self.name.is_empty() && self.name != asked.name;
        match service.and_then(Service::owner) {
            Some(owner) if owner == asked.owner => false,
            Some(_) => is_renamed || !in_use.is_some_and(|endpoint| self.has_published(endpoint)),
            None => is_renamed,
        }
    }

    /// Binds it to an owner and a place.
    pub fn set_location(&mut self, target: &Target, place: &Place) {
        self.owner = target.owner.to_string();
        self.name.clone_from(&target.name);
        self.service.clone_from(&place.service);
        self.namespace.clone_from(&place.namespace);
    }

    /// Whether `next` permits what this one does not, so that the caller has to store it first.
    pub fn is_superseded_by(&self, next: &Self) -> bool {
        (&self.owner, &self.name, &self.namespace, &self.claim)
            != (&next.owner, &next.name, &next.namespace, &next.claim)
    }

    /// Saves `service` as the last run, if it has its address.
    pub fn remember(&mut self, service: &Service) {
        let summary = |saved: &Self| {
            hash(&(&saved.published, saved.last_run.as_ref().map(|json| json.0.get())))
        };
        if service.saved_as.get() != Some(&summary(self))
            && let Some(last_run) = LastRun::of(service, self.published.as_ref())
        {
            let json = to_raw_value(&last_run).expect("it has only string keys");
            self.last_run = Some(LastRunJson(json.into()));
            service.saved_as.get_or_init(|| summary(self));
        }
    }

    /// Whether its Service has had an address.
    pub fn has_run(&self) -> bool {
        self.published.is_some() || self.last_run.is_some()
    }

    pub fn last_run(&self) -> Result<Option<Box<LastRun>>> {
        let decoded = self.last_run.as_ref().map(|json| serde_json::from_str(json.0.get()));
        decoded.transpose().map_err(|error| damaged(&error))
    }

    /// For how much longer an Ensure with it could make a Service.
    pub fn unsettled_for(&self, now: Timestamp) -> Option<Duration> {
        self.create_token?.unsettled_for(now)
    }

    /// The part that holds for all of an owner's load balancers.
    pub fn for_owner(&self) -> Self {
        Self {
            owner: self.owner.clone(),
            namespace: self.namespace.clone(),
            claim: self.claim.clone(),
            infra: self.infra.clone(),
            create_token: self.create_token,
            ..Self::default()
        }
    }

    /// This placement's address and last run, combined with the owner-wide placement `owners`. One
    /// that was issued for another name than `request`'s passes on only its address.
    pub fn under(mut self, owners: &Self, request: &Ensure) -> Result<Self> {
        if !self.name.is_empty() && self.name != request.target.name {
            let fits = self.last_run()?.is_some_and(|ran| ran.has_address_for(request));
            self.last_run = None;
            self.published.take_if(|published| {
                !fits
                    || published.kind != AddressKind::Ingress
                    || IpFamily::of(&published.endpoint.host).is_none()
            });
        }
        Ok(Self { published: self.published, last_run: self.last_run, ..owners.for_owner() })
    }

    pub fn service(&self) -> Option<Place> {
        (!self.is_empty() && !self.service.is_empty())
            .then(|| Place { namespace: self.namespace.clone(), service: self.service.clone() })
    }

    /// `asked`, under the name that this placement has.
    pub fn renamed(&self, asked: &Target) -> Target {
        Target { name: self.name.clone(), ..asked.clone() }
    }

    /// Refuses to switch between a user's existing Service and a managed one once an address is published.
    pub fn require_same_mode(&self, existing: bool) -> Result<()> {
        if self.existing == existing || self.published.is_none() {
            return Ok(());
        }
        let whose = if self.existing { "does not manage" } else { "manages" };
        let message = format!(
            "the endpoint is that of the Service {}/{}, which infralb {whose}, so no other can take its place.",
            self.namespace, self.name
        );
        Err(Reason::WouldDisrupt.error(message).about("placement", "is for another Service"))
    }
}

fn damaged(why: &dyn std::fmt::Display) -> Error {
    let message = format!(
        "the placement is damaged ({}), so nothing was changed. Put the stored one back, or remove it.",
        relay(&why.to_string())
    );
    Reason::InvalidField.error(message).about("placement", "must be one from an earlier reply")
}
