//! Turns each request into the model's, or into one error that lists every bad field.

use std::{str::FromStr, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{check::Check, v1};
use crate::model::{
    Address, CheckCredentials, Create, CreateToken, Delete, Endpoint, Ensure, Error, Get, Imposed,
    List, Owner, OwnerFilter, Place, Prune, Result, SecretRef, ServiceMatch, Target, Version, View,
    Watch, name,
};

/// The longest `wait` that a request may ask for.
pub const MAX_WAIT: Duration = Duration::from_hours(1);
const MAX_PAGE: usize = 1_000;
const MAX_VERSIONS: usize = 4;
const MAX_KEPT: usize = 10_000;

impl Check {
    fn target(&mut self, target: Option<v1::LoadBalancerRef>) -> Target {
        let target = target.unwrap_or_default();
        let owner = self.owner("ref.owner", target.owner);
        Target {
            name: self.required("ref.name", target.name, name::OBJECT_NAME),
            namespace: self.optional("ref.namespace", target.namespace, name::DNS_LABEL),
            secret: target
                .kubeconfig_secret
                .map(|secret| self.secret("ref.kubeconfig_secret", secret, &owner.namespace)),
            owner,
        }
    }

    fn owner(&mut self, field: &str, owner: Option<v1::Owner>) -> Owner {
        let owner = owner.unwrap_or_default();
        self.follows(format_args!("{field}.kind"), &owner.kind, name::KIND);
        Owner {
            kind: owner.kind,
            namespace: self.required(
                format_args!("{field}.namespace"),
                owner.namespace,
                name::DNS_LABEL,
            ),
            name: self.required(format_args!("{field}.name"), owner.name, name::OBJECT_NAME),
        }
    }

    fn secret(&mut self, field: &str, secret: v1::SecretRef, owner_namespace: &str) -> SecretRef {
        let namespace =
            self.optional(format_args!("{field}.namespace"), secret.namespace, name::DNS_LABEL);
        SecretRef {
            namespace: namespace.unwrap_or_else(|| owner_namespace.to_owned()),
            name: self.required(format_args!("{field}.name"), secret.name, name::OBJECT_NAME),
        }
    }

    fn wait(&mut self, wait: Option<prost_types::Duration>) -> Duration {
        let wait = wait
            .map_or(Ok(Duration::ZERO), Duration::try_from)
            .ok()
            .filter(|wait| *wait <= MAX_WAIT);
        if wait.is_none() {
            self.bad("wait", format!("must be from 0s to {MAX_WAIT:?}"));
        }
        wait.unwrap_or_default()
    }

    fn published(&mut self, address: Option<v1::Address>) -> Option<Address> {
        let address = address?;
        if address.kind == 0 {
            self.bad("published_address.kind", "is required");
        }
        let endpoint =
            self.endpoint("published_address.endpoint", address.endpoint.unwrap_or_default());
        Some(Address { kind: self.choice("published_address.kind", address.kind)?, endpoint })
    }

    fn endpoint(&mut self, field: &str, endpoint: v1::Endpoint) -> Endpoint {
        Endpoint {
            host: self.required(format_args!("{field}.host"), endpoint.host, name::HOST),
            port: self.required_port(format_args!("{field}.port"), endpoint.port),
        }
    }

    /// A value that the server gave out. `None` if it is empty.
    fn opaque<T: FromStr>(&mut self, field: &str, value: &str) -> Option<T> {
        if value.is_empty() {
            return None;
        }
        self.parsed(field, value, "a value from an earlier reply")
    }

    fn not_older_than(&mut self, seen: Vec<String>) -> Version {
        let seen = self.at_most("not_older_than", seen, MAX_VERSIONS);
        let seen: Vec<_> =
            seen.iter().filter_map(|text| self.opaque("not_older_than", text)).collect();
        Version::newest(&seen)
    }

    fn settle_token(&mut self, text: &str) -> Option<CreateToken> {
        let token: CreateToken = self.opaque("settle_token", text)?;
        if !token.is_plausible(Timestamp::now()) {
            self.bad("settle_token", "was issued in the future, so a server's clock is wrong");
        }
        Some(token)
    }

    fn service_match(&mut self, wanted: v1::ServiceMatch) -> ServiceMatch {
        ServiceMatch {
            selector: self.labels("adopt_if.selector", wanted.selector),
            labels: self.labels("adopt_if.labels", wanted.labels),
        }
    }

    fn page_token(&mut self, token: &str) -> Option<Place> {
        let parts = token
            .split_once('/')
            .filter(|parts| <[_; 2]>::from(*parts).into_iter().all(name::DNS_LABEL.holds));
        if parts.is_none() && !token.is_empty() {
            self.bad("page_token", "must be the next_page_token of an earlier reply");
        }
        parts.map(|(namespace, service)| Place {
            namespace: namespace.into(),
            service: service.into(),
        })
    }
}

impl TryFrom<v1::EnsureLoadBalancerRequest> for Ensure {
    type Error = Error;

    fn try_from(request: v1::EnsureLoadBalancerRequest) -> Result<Self> {
        let mut check = Check::default();
        if request.adopt_if.is_some() && !request.adopt {
            check.bad("adopt_if", "needs adopt");
        }
        let create =
            match (request.only_existing, check.opaque("create_token", &request.create_token)) {
                (true, Some(token)) => Create::With(token),
                (true, None) => Create::Never,
                (false, token) => {
                    if token.is_some() {
                        check.bad("create_token", "needs only_existing");
                    }
                    Create::Always
                }
            };
        let ensure = Self {
            imposed: Imposed::default(),
            binding: None,
            target: check.target(request.r#ref),
            spec: check.spec(request.spec.unwrap_or_default()),
            wait: check.wait(request.wait),
            adopt: request.adopt.then(|| check.service_match(request.adopt_if.unwrap_or_default())),
            dry_run: request.dry_run,
            published: check.published(request.published_address),
            endpoint_in_use: request
                .endpoint_in_use
                .map(|endpoint| check.endpoint("endpoint_in_use", endpoint)),
            infra_id: check.opaque("infra_id", &request.infra_id),
            create,
            view: View {
                not_older_than: check.not_older_than(request.not_older_than),
                backends: request.backends,
            },
        };
        check.finish(ensure)
    }
}

impl TryFrom<v1::DeleteLoadBalancerRequest> for Delete {
    type Error = Error;

    fn try_from(request: v1::DeleteLoadBalancerRequest) -> Result<Self> {
        let mut check = Check::default();
        if request.keep_service && request.delete_empty_namespace {
            check.bad("delete_empty_namespace", "cannot go with keep_service");
        }
        let delete = Self {
            target: check.target(request.r#ref),
            wait: check.wait(request.wait),
            keep_service: request.keep_service,
            empty_namespace_too: request.delete_empty_namespace,
            adopt: request.adopt_if.map(|wanted| check.service_match(wanted)),
            infra_id: check.opaque("infra_id", &request.infra_id),
            dry_run: request.dry_run,
            settle: check.settle_token(&request.settle_token),
            seen: check.opaque("seen_version", &request.seen_version),
        };
        check.finish(delete)
    }
}

impl TryFrom<v1::PruneLoadBalancersRequest> for Prune {
    type Error = Error;

    fn try_from(request: v1::PruneLoadBalancersRequest) -> Result<Self> {
        let mut check = Check::default();
        let owner = check.owner("owner", request.owner);
        let prune = Self {
            namespace: check.optional("namespace", request.namespace, name::DNS_LABEL),
            secret: request
                .kubeconfig_secret
                .map(|secret| check.secret("kubeconfig_secret", secret, &owner.namespace)),
            owner,
            keep: check.at_most("keep", request.keep, MAX_KEPT),
            infra_id: check.opaque("infra_id", &request.infra_id),
            dry_run: request.dry_run,
            settle: check.settle_token(&request.settle_token),
        };
        check.finish(prune)
    }
}

impl TryFrom<v1::GetEndpointRequest> for Get {
    type Error = Error;

    fn try_from(request: v1::GetEndpointRequest) -> Result<Self> {
        let mut check = Check::default();
        let get = Self {
            target: check.target(request.r#ref),
            wait: check.wait(request.wait),
            explain: request.explain,
            published: check.published(request.published_address),
            endpoint_in_use: request
                .endpoint_in_use
                .map(|endpoint| check.endpoint("endpoint_in_use", endpoint)),
            allow_absent: request.allow_absent,
            infra_id: check.opaque("infra_id", &request.infra_id),
            view: View {
                not_older_than: check.not_older_than(request.not_older_than),
                backends: request.backends,
            },
        };
        check.finish(get)
    }
}

fn checked_target(target: Option<v1::LoadBalancerRef>) -> Result<Target> {
    let mut check = Check::default();
    let target = check.target(target);
    check.finish(target)
}

impl TryFrom<v1::WatchEndpointRequest> for Watch {
    type Error = Error;

    fn try_from(request: v1::WatchEndpointRequest) -> Result<Self> {
        Ok(Self { target: checked_target(request.r#ref)?, backends: false })
    }
}

impl TryFrom<v1::WatchLoadBalancerRequest> for Watch {
    type Error = Error;

    fn try_from(request: v1::WatchLoadBalancerRequest) -> Result<Self> {
        Ok(Self { target: checked_target(request.r#ref)?, backends: request.backends })
    }
}

impl TryFrom<v1::CheckCredentialsRequest> for CheckCredentials {
    type Error = Error;

    fn try_from(request: v1::CheckCredentialsRequest) -> Result<Self> {
        let mut target = request.r#ref.unwrap_or_default();
        target.name = "any".into();
        let mut check = Check::default();
        let checked = Self {
            target: check.target(Some(target)),
            gateway: check.gateway("gateway", &request.gateway),
        };
        check.finish(checked)
    }
}

impl TryFrom<v1::ListLoadBalancersRequest> for List {
    type Error = Error;

    fn try_from(request: v1::ListLoadBalancersRequest) -> Result<Self> {
        let mut check = Check::default();
        let owner = request.owner.unwrap_or_default();
        let secret = request
            .kubeconfig_secret
            .map(|secret| check.secret("kubeconfig_secret", secret, &owner.namespace));
        if secret.as_ref().is_some_and(|secret| secret.namespace.is_empty()) {
            check.bad("kubeconfig_secret.namespace", "is required when owner.namespace is empty");
        }
        let page_size = usize::try_from(request.page_size).ok().filter(|size| *size <= MAX_PAGE);
        if page_size.is_none() {
            check.bad("page_size", format!("{} must be from 0 to {MAX_PAGE}", request.page_size));
        }
        let list = Self {
            owner: OwnerFilter {
                kind: check.optional("owner.kind", owner.kind, name::KIND),
                namespace: check.optional("owner.namespace", owner.namespace, name::DNS_LABEL),
                name: check.optional("owner.name", owner.name, name::OBJECT_NAME),
            },
            namespace: check.optional("namespace", request.namespace, name::DNS_LABEL),
            secret,
            backends: request.backends,
            unowned: request.unowned,
            page_size: page_size.filter(|size| *size > 0).unwrap_or(100),
            after: check.page_token(&request.page_token),
        };
        check.finish(list)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn hostile_text_and_numbers_give_a_bounded_printable_error(text in ".{0,300}\\n", number: i32, seconds: i64) {
            let map = crate::model::labels([(text.as_str(), text.as_str())]);
            let port = v1::Port { name: text.clone(), protocol: number, port: number, ..Default::default() };
            let error = Ensure::try_from(v1::EnsureLoadBalancerRequest {
                r#ref: Some(v1::LoadBalancerRef { name: text.clone(), ..Default::default() }),
                spec: Some(v1::LoadBalancerSpec {
                    ports: vec![port; 30],
                    labels: map.clone().into(),
                    annotations: map.into(),
                    source_ranges: vec![text],
                    ..Default::default()
                }),
                wait: Some(prost_types::Duration { seconds, nanos: number }),
                ..Default::default()
            }).unwrap_err();
            prop_assert!(error.violations.iter().any(|bad| bad.field == "ref.name"));
            prop_assert!(error.violations.len() <= 20 && !error.message.contains(char::is_control));
        }
    }
}
