//! Turns each request into the model's, or into one error that lists every bad field.

use std::time::Duration;

use super::{check::Check, v1};
use crate::model::{
    CheckCredentials, ClaimAll, Delete, Endpoint, Ensure, Error, Get, List, Owner, OwnerFilter,
    Place, Prune, Result, SecretRef, ServiceMatch, Target, Version, View, Watch, WatchInstances,
    name, text::quote,
};

/// The longest `wait` that a request may ask for.
pub const MAX_WAIT: Duration = Duration::from_hours(1);
const MAX_PAGE: usize = 1_000;
const MAX_VERSIONS: usize = 4;
const MAX_KEPT: usize = 10_000;
/// Kubernetes' limit on the total size of an object's annotations.
const MAX_PLACEMENT: usize = 256 << 10;
/// This server's version, as `min_server_version` spells it.
pub(super) const VERSION: &str =
    concat!("v", env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));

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

    fn endpoint(&mut self, field: &str, endpoint: v1::Endpoint) -> Endpoint {
        Endpoint {
            host: self.required(format_args!("{field}.host"), endpoint.host, name::HOST),
            port: self.required_port(format_args!("{field}.port"), endpoint.port),
        }
    }

    fn not_older_than(&mut self, seen: Vec<String>) -> Version {
        let seen = self.at_most("not_older_than", seen, MAX_VERSIONS);
        let seen: Vec<_> = (seen.iter().filter(|text| !text.is_empty()))
            .filter_map(|text| self.parsed("not_older_than", text, "a value from an earlier reply"))
            .collect();
        Version::newest(&seen)
    }

    fn placement(&mut self, field: &str, placement: Option<String>) -> Option<String> {
        if placement.as_ref().is_some_and(|text| text.len() > MAX_PLACEMENT) {
            self.bad(field, format!("is over the limit of {} KiB", MAX_PLACEMENT >> 10));
        }
        placement
    }

    /// Rejects a request that sets a retired field or needs a newer server. Ignoring such fields
    /// would silently drop a guarantee.
    fn release(&mut self, min_server_version: &str, retired: &[(&str, bool)]) {
        let numbers = |version: &str| -> Option<Vec<u32>> {
            version.strip_prefix('v')?.split('.').map(|number| number.parse().ok()).collect()
        };
        let least = numbers(min_server_version);
        let infra_id = ("infra_id", least.is_none() && !min_server_version.is_empty());
        for (field, _) in retired.iter().chain([&infra_id]).filter(|(_, is_set)| *is_set) {
            self.bad(
                field,
                "has been replaced by `placement` in infralb 0.2, so upgrade the caller",
            );
        }
        if least.is_some_and(|least| least.get(..2) > numbers(VERSION).as_deref()) {
            let problem = format!(
                "is {}, so upgrade this server, which is {VERSION}",
                quote(min_server_version)
            );
            self.bad("min_server_version", problem);
        }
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
        #[expect(deprecated, reason = "they are read to be refused")]
        let retired = [
            ("published_address", request.published_address.is_some()),
            ("only_existing", request.only_existing),
            ("create_token", !request.create_token.is_empty()),
        ];
        check.release(&request.min_server_version, &retired);
        let ensure = Self {
            target: check.target(request.r#ref),
            spec: check.spec(request.spec.unwrap_or_default()),
            wait: check.wait(request.wait),
            adopt: request.adopt.then(|| check.service_match(request.adopt_if.unwrap_or_default())),
            reclaim: request.reclaim,
            dry_run: request.dry_run,
            endpoint_in_use: request
                .endpoint_in_use
                .map(|endpoint| check.endpoint("endpoint_in_use", endpoint)),
            placement: check.placement("placement", request.placement),
            owner_placement: check.placement("owner_placement", request.owner_placement),
            view: View {
                not_older_than: check.not_older_than(request.not_older_than),
                backends: request.backends,
            },
            ..Self::default()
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
        if !request.selector.is_empty() && !request.keep_service {
            check.bad("selector", "needs keep_service");
        }
        #[expect(deprecated, reason = "they are read to be refused")]
        let retired = [
            ("settle_token", !request.settle_token.is_empty()),
            ("seen_version", !request.seen_version.is_empty()),
        ];
        check.release(&request.min_server_version, &retired);
        let delete = Self {
            target: check.target(request.r#ref),
            wait: check.wait(request.wait),
            keep_service: request.keep_service,
            selector: check.labels("selector", request.selector),
            empty_namespace_too: request.delete_empty_namespace,
            adopt: request.adopt_if.map(|wanted| check.service_match(wanted)),
            dry_run: request.dry_run,
            placement: check.placement("placement", request.placement),
            owner_placement: check.placement("owner_placement", request.owner_placement),
        };
        check.finish(delete)
    }
}

impl TryFrom<v1::PruneLoadBalancersRequest> for Prune {
    type Error = Error;

    fn try_from(request: v1::PruneLoadBalancersRequest) -> Result<Self> {
        let mut check = Check::default();
        #[expect(deprecated, reason = "it is read to be refused")]
        let retired = [("settle_token", !request.settle_token.is_empty())];
        check.release(&request.min_server_version, &retired);
        let owner = check.owner("owner", request.owner);
        let prune = Self {
            namespace: check.optional("namespace", request.namespace, name::DNS_LABEL),
            secret: request
                .kubeconfig_secret
                .map(|secret| check.secret("kubeconfig_secret", secret, &owner.namespace)),
            owner,
            keep: check.at_most("keep", request.keep, MAX_KEPT),
            dry_run: request.dry_run,
            placement: check.placement("placement", request.placement),
        };
        check.finish(prune)
    }
}

impl TryFrom<v1::ClaimLoadBalancersRequest> for ClaimAll {
    type Error = Error;

    fn try_from(request: v1::ClaimLoadBalancersRequest) -> Result<Self> {
        let mut check = Check::default();
        let owner = check.owner("owner", request.owner);
        let claim = Self {
            namespace: check.optional("namespace", request.namespace, name::DNS_LABEL),
            secret: request
                .kubeconfig_secret
                .map(|secret| check.secret("kubeconfig_secret", secret, &owner.namespace)),
            owner,
            placement: check.placement("placement", Some(request.placement)).unwrap_or_default(),
            reclaim: request.reclaim,
        };
        check.finish(claim)
    }
}

impl TryFrom<v1::GetEndpointRequest> for Get {
    type Error = Error;

    fn try_from(request: v1::GetEndpointRequest) -> Result<Self> {
        let mut check = Check::default();
        #[expect(deprecated, reason = "it is read to be refused")]
        let retired = [("published_address", request.published_address.is_some())];
        check.release(&request.min_server_version, &retired);
        let get = Self {
            target: check.target(request.r#ref),
            wait: check.wait(request.wait),
            explain: request.explain,
            endpoint_in_use: request
                .endpoint_in_use
                .map(|endpoint| check.endpoint("endpoint_in_use", endpoint)),
            allow_absent: request.allow_absent,
            placement: check.placement("placement", request.placement),
            existing_service: request.existing_service,
            view: View {
                not_older_than: check.not_older_than(request.not_older_than),
                backends: request.backends,
            },
        };
        check.finish(get)
    }
}

impl TryFrom<v1::WatchEndpointRequest> for Watch {
    type Error = Error;

    fn try_from(request: v1::WatchEndpointRequest) -> Result<Self> {
        let mut check = Check::default();
        let watch = Self { target: check.target(request.r#ref), backends: request.backends };
        check.finish(watch)
    }
}

impl TryFrom<v1::WatchInstancesRequest> for WatchInstances {
    type Error = Error;

    fn try_from(request: v1::WatchInstancesRequest) -> Result<Self> {
        let mut check = Check::default();
        if request.selector.is_empty() {
            check.bad("selector", "is required");
        }
        let owner = check.owner("owner", request.owner);
        let target = Target {
            name: owner.name.clone(),
            namespace: check.optional("namespace", request.namespace, name::DNS_LABEL),
            secret: request
                .kubeconfig_secret
                .map(|secret| check.secret("kubeconfig_secret", secret, &owner.namespace)),
            owner,
        };
        let watch = Self {
            target,
            selector: check.labels("selector", request.selector),
            interface: check.optional("interface", request.interface, name::WORD),
        };
        check.finish(watch)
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
            with_hostnames: request.with_hostnames,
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
