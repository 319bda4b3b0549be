//! What would happen to each Service of a tenant that infralb does not serve yet.

use std::{collections::HashMap, sync::Arc};

use serde::Serialize;

use super::failed;
use crate::{
    api::{client::Client, status::CallError},
    capi::KUBEVIRT,
    k8s::{Key, Secrets},
    model::{Reason, text::upper_snake_case},
    survey::{
        fleet::Member,
        forecast::{Forecast, Outcome},
        tenants,
    },
    tenant::{
        Machine, Rules,
        preview::{self, Preview},
    },
};

pub struct Tenants {
    pub secrets: Secrets,
    /// The KubevirtMachines by their Cluster.
    pub machines: HashMap<Key, Vec<Arc<Machine>>>,
    pub rules: Rules,
}

#[derive(Serialize)]
pub struct TenantService {
    /// `NAMESPACE/NAME` in the tenant.
    pub service: String,
    #[serde(flatten)]
    pub forecast: Forecast,
}

impl Tenants {
    /// A tenant that cannot be read is noted in `cluster`.
    pub async fn services(
        &self,
        client: &Client,
        member: Member<'_>,
        cluster: &mut Forecast,
    ) -> Result<Vec<TenantService>, CallError> {
        let object = member.subject.object;
        let has_tenant =
            member.subject.adapter.kind.name == KUBEVIRT.kind.name && !object.meta.is_deleting();
        let Some(name) = member.subject.cluster_name().filter(|_| has_tenant) else {
            return Ok(Vec::new());
        };
        let services = match tenants::read_one(&self.secrets, member, name, true, false).await {
            Ok(contents) => contents.services.unwrap_or_default(),
            Err(verdict) => {
                // A cluster without its kubeconfig has no Services yet.
                if verdict.reason.parse() != Ok(Reason::SecretNotFound) {
                    cluster.note(&verdict.reason, verdict.message);
                }
                Vec::new()
            }
        };
        let machines = self.machines.get(&Key::new(&object.meta.namespace, name));
        let machines = machines.map_or(&[][..], Vec::as_slice);
        let mut rows = Vec::new();
        for preview in preview::of_tenant(object, name, machines, &services, &self.rules) {
            let forecast = forecast(client, &preview).await.or_else(failed)?;
            rows.push(TenantService { service: preview.service.meta.key().to_string(), forecast });
        }
        Ok(rows)
    }
}

async fn forecast(client: &Client, preview: &Preview<'_>) -> Result<Forecast, CallError> {
    let reply = match &preview.request {
        Ok(request) => client.ensure(request.clone()).await?,
        Err(why) => {
            return Ok(Outcome::Refused.because(&upper_snake_case(&why.reason), &*why.message));
        }
    };
    if let Some(why) = preview.held_back(&reply) {
        return Ok(Outcome::Refused.because("HELD_BACK", why));
    }
    let mut forecast = Forecast::of_dry_run(None, &reply);
    if forecast.outcome == Outcome::Create
        && !preview.service.status.load_balancer.ingress.is_empty()
    {
        let message = "It shows an address, but has no load balancer beside the VMs. A new one would get another.";
        forecast.note(Reason::ServiceNotFound.into(), message.into());
    }
    for (reason, message) in preview.notes(&reply) {
        forecast.note(reason, message);
    }
    Ok(forecast)
}
