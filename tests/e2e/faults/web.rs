//! Owners who compete for overlapping web names on one Gateway, through two servers, and lose routes.

use std::{collections::BTreeSet, sync::Arc};

use fastrand::Rng;
use http::Method;
use infralb::v1;
use serde_json::Value;
use testbed::{Kube, eventually, fixtures::text, path};
use tokio::{sync::Mutex, task::JoinSet};
use tonic::Status;

use super::rival::assert_outage;
use crate::support::lab::*;

const OWNERS: usize = 6;
/// The owners share one domain, so that these clash.
const NAMES: [&str; 8] = ["*", "a", "b", "c", "*.a.", "x.a.", "*.b.", "x.b."];
const DOMAIN: &str = "shared.faults.apps.example.net";

/// Its calls run in the background, one at a time for each owner.
pub struct WebCaller {
    infra: Kube,
    owners: Vec<Arc<Mutex<Owner>>>,
    /// Each gives true if a name was refused.
    calls: parking_lot::Mutex<JoinSet<bool>>,
}

struct Owner {
    rpc: Rpc,
    request: v1::EnsureLoadBalancerRequest,
}

impl Owner {
    async fn ensure(&mut self, names: Vec<String>) -> Result<(), Status> {
        spec(&mut self.request).gateway_hostnames = names;
        self.rpc.ensure_load_balancer(self.request.clone()).await.map(drop)
    }

    async fn delete(&mut self) -> Result<(), Status> {
        let r#ref = self.request.r#ref.clone();
        let request = v1::DeleteLoadBalancerRequest { r#ref, ..Default::default() };
        self.rpc.delete_load_balancer(request).await.map(drop)
    }

    /// Finishes what a fault has interrupted, and returns the names that it has then.
    async fn settle(&mut self) -> Result<Vec<String>, Status> {
        let r#ref = self.request.r#ref.clone();
        let request = v1::GetEndpointRequest { r#ref, allow_absent: true, ..Default::default() };
        let found = self.rpc.get_endpoint(request).await?.into_inner().load_balancer.unwrap();
        if !found.gateway_hostnames.is_empty() {
            match self.ensure(found.gateway_hostnames.clone()).await {
                Err(status) if reason(&status) == "NAME_TAKEN" => {}
                ensured => return ensured.map(|()| found.gateway_hostnames),
            }
        }
        self.delete().await.map(|()| Vec::new())
    }
}

impl WebCaller {
    pub fn new(labs: [&Lab; 2]) -> Self {
        let owners = (0..OWNERS).map(|index| {
            let (lab, name) = (labs[index % 2], format!("web-{index}"));
            let mut request = lab.request(&name);
            target(&mut request).owner.as_mut().unwrap().name = name;
            let spec = spec(&mut request);
            spec.ports = vec![port(80), port(443)];
            spec.gateway = format!("{}/web", lab.ns);
            spec.gateway_host_prefix = "shared".into();
            Arc::new(Mutex::new(Owner { rpc: lab.rpc.clone(), request }))
        });
        Self {
            infra: labs[0].infra.clone(),
            owners: owners.collect(),
            calls: parking_lot::Mutex::default(),
        }
    }

    pub fn operate(&self, mut rng: Rng) {
        let (owner, infra) = (self.owners[rng.usize(..OWNERS)].clone(), self.infra.clone());
        self.calls.lock().spawn(async move {
            let mut owner = owner.lock().await;
            let result = match rng.u8(..6) {
                0 => owner.delete().await,
                1 => {
                    let service = &target(&mut owner.request).name;
                    let routes = path("httproutes", "faults", "");
                    let own = format!("{routes}?labelSelector=infralb.io/service%3D{service}");
                    // The infra cluster may be down.
                    drop(infra.send(Method::DELETE, &own, &Value::Null).await);
                    Ok(())
                }
                _ => {
                    let names = rng.choose_multiple(NAMES, 2).into_iter();
                    let in_full = |name: &str| {
                        if name.contains('.') { format!("{name}{DOMAIN}") } else { name.into() }
                    };
                    owner.ensure(names.map(in_full).collect()).await
                }
            };
            let Err(status) = result else { return false };
            // An API server that is starting serves no Gateway for a moment.
            if !["NAME_TAKEN", "CONFLICT", "INFRA_REJECTED"].contains(&reason(&status).as_str()) {
                assert_outage(&status);
            }
            reason(&status) == "NAME_TAKEN"
        });
    }

    /// Checks the routes, and deletes everything. Returns how many operations there were, and how many were refused.
    pub async fn finish(self) -> (usize, usize) {
        let results = self.calls.into_inner().join_all().await;
        let routed = async || {
            let routes = self.infra.routes("faults").await;
            let parts = ["/metadata/labels/infralb.io~1service", "/spec/hostnames/0", "/kind"];
            let routed = routes.iter().map(|route| parts.map(|part| text(route, part).to_owned()));
            routed.collect::<BTreeSet<_>>()
        };
        let routes = eventually(async || {
            let mut wanted = BTreeSet::new();
            for (index, owner) in self.owners.iter().enumerate() {
                for name in
                    owner.lock().await.settle().await.map_err(|status| status.to_string())?
                {
                    let route = |kind: &str| [format!("web-{index}"), name.clone(), kind.into()];
                    wanted.extend(["HTTPRoute", "TLSRoute"].map(route));
                }
            }
            let routes = routed().await;
            if routes == wanted {
                Ok(routes)
            } else {
                Err(format!("{routes:?} are not {wanted:?}"))
            }
        })
        .await;
        for [service, name, _] in &routes {
            let covers = |other: &str| {
                name.strip_prefix('*').map_or(name == other, |end| other.ends_with(end))
            };
            let rival = routes.iter().find(|[theirs, other, _]| theirs != service && covers(other));
            assert_eq!(rival, None, "it overlaps {name} of {service}");
        }
        eventually(async || {
            for owner in &self.owners {
                owner.lock().await.delete().await.map_err(|status| status.to_string())?;
            }
            let left = routed().await;
            left.is_empty().then_some(()).ok_or_else(|| format!("{left:?} were left"))
        })
        .await;
        (results.len(), results.into_iter().filter(|refused| *refused).count())
    }
}
