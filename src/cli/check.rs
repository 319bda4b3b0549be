//! `check`: what each cluster's credentials lack, and what infralb would do to its Service.
//!
//! It makes only dry runs. `forecast` reads their replies, `takeover` makes those for tenants'
//! Services, `rbac` turns what is missing into manifests, and `print` shows it all.

mod print;
mod rbac;
mod takeover;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use anyhow::Context;
use clap::Args;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::{
    print::{CheckOutput, Row},
    rbac::{Account, Grant},
    takeover::Tenants,
};
use super::{
    Exit,
    connection::{Invocation, ScopeArgs},
    output,
};
use crate::{
    api::{client::Client, status::CallError, v1},
    capi::{
        Intent,
        options::{TENANT_SERVICES, is_on, tenant_gateway},
        tenants,
    },
    k8s::{Refresh, Secrets},
    model::flag,
    server::local::Confinement,
    survey::{
        fleet::{self, Fleet, Manager, Member, stops_the_command},
        forecast::{Forecast, Outcome},
        spinner::Spinner,
    },
    tenant::Rules,
};

/// Dry runs pass through admission, so they are kept to what a controller would send.
const PARALLEL_CLUSTERS: usize = 32;

#[derive(Args)]
#[command(mut_arg("node_grace", |flag| flag.hide(true)))]
pub struct Check {
    /// The policy that the server has, or is to have; implies --local
    #[arg(long, env = "INFRALB_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// As the server's flag of this name; implies --local
    #[arg(long, env = "INFRALB_SHARED_SECRET_NAMESPACE", value_name = "NAMESPACE", value_delimiter = ',', value_parser = flag::namespace)]
    shared_secret_namespace: Vec<String>,
    /// Print only the RBAC that grants what the credentials lack
    #[arg(long, env = "INFRALB_RBAC", value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "usual", ignore_case = true)]
    rbac: Option<Grant>,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    rules: Rules,
}

type CredentialsResult = Result<v1::CheckCredentialsResponse, CallError>;

struct Checker {
    client: Client,
    is_local: bool,
    tenants: Tenants,
    /// Clusters that share their credentials and their infra namespace share one call.
    results: Mutex<HashMap<v1::CheckCredentialsRequest, Arc<OnceCell<CredentialsResult>>>>,
}

pub async fn run(args: Check, invocation: &Invocation) -> anyhow::Result<Exit> {
    let Check { policy, shared_secret_namespace, rbac, scope, rules } = args;
    let connection = &scope.connection;
    let is_local = scope.is_local() || policy.is_some() || !shared_secret_namespace.is_empty();
    let client = if is_local {
        let confinement = Confinement::AsInstalled(policy.as_deref());
        connection.local_client(confinement, shared_secret_namespace, Refresh::ByWatch).await?
    } else {
        Client::new(connection.remote.clone(), 1)?
    };
    let namespace = scope.namespace().await?;
    let progress = Spinner::start("Listing the clusters")?;
    let api = connection.management().await?;
    let fleet = Fleet::read(api, &namespace).await?;
    let members = fleet.members();
    let machines =
        fleet::machines(api, &namespace).await.context("cannot list the KubevirtMachines")?;
    let tenants = Tenants { secrets: Secrets::new(api), machines, rules };
    let checker = Checker { client, is_local, tenants, results: Mutex::default() };
    let jobs = members
        .iter()
        .map(|member| (member.subject.object.meta.key().to_string(), checker.row(*member)));
    let rows = progress.gather("Checking the clusters", jobs, PARALLEL_CLUSTERS).await;
    drop(progress);

    let report =
        CheckOutput::new(rows.into_iter().collect::<anyhow::Result<_>>()?, fleet.problems.clone());
    if let Some(grant) = rbac {
        output::print(&rbac::manifests(report.accesses(), grant)?)?;
        let warnings = report.unchecked_credentials();
        anstream::eprint!("{warnings}");
        return Ok(if warnings.is_empty() { Exit::Done } else { Exit::NotWorking });
    }
    let mut again =
        if namespace.is_empty() { vec!["check", "-A"] } else { vec!["check", "-n", &namespace] };
    again.push("--rbac");
    connection.output.show(&report, || report.text(&namespace, &invocation.command(&again)))?;
    Ok(if report.passes() { Exit::Done } else { Exit::NotWorking })
}

impl Checker {
    async fn row(&self, member: Member<'_>) -> anyhow::Result<Row> {
        let subject = member.subject;
        let mut row = Row::new(member.heading(), Outcome::Skipped.into());
        let tenants = member.tenants().map(|(placement, secret)| (secret, placement.namespace));
        let target = match (member.manager(), member.cluster, subject.target()) {
            (Manager::Other(_), ..) => Err("another program manages it"),
            _ if subject.object.meta.is_deleting() => Err("it is being deleted"),
            (_, Some(_), Some(target)) => Ok(target),
            _ => Err("no Cluster owns it"),
        };
        let mut control_plane =
            target.iter().map(|target| (member.secret(), target.namespace.clone())).next();
        if let Some((_, namespace)) = &mut control_plane
            && !subject.placement().is_empty()
        {
            // An error is ignored here, since the calls below hit and report it too.
            match self.client.get(v1::GetEndpointRequest { backends: false, ..subject.get() }).await
            {
                Ok(found) => found.namespace().clone_into(namespace),
                Err(error) => *namespace = error.namespace.unwrap_or(namespace.clone()),
            }
        }
        let behind = |gateway: Option<String>, is_web: bool| v1::CheckCredentialsRequest {
            with_hostnames: is_web && gateway.is_some(),
            gateway: gateway.unwrap_or_default(),
            r#ref: None,
        };
        let web = tenant_gateway(&subject.object.meta).ok().flatten();
        let web = behind(web.map(|gateway| gateway.to_string()), true);
        let mut places = Vec::from_iter(
            control_plane.map(|place| (place, behind(subject.valid_gateway(), false))),
        );
        if let Some(place) = tenants.clone()
            && (web.with_hostnames || places.iter().all(|(first, _)| *first != place))
        {
            places.push((place, web));
        }
        for ((secret, namespace), request) in places {
            match self.access(member, secret, namespace, request).await {
                Ok(access) => row.credentials.extend(access),
                Err(error) => {
                    row.forecast = failed(error)?;
                    return Ok(row);
                }
            }
        }
        row.forecast = match target {
            Ok(_) => self.dry_run(member).await.or_else(failed)?,
            Err(why) => Outcome::Skipped.because("", why),
        };
        if let Some((kubeconfig_secret, namespace)) = tenants {
            let owner = Some(tenants::owner(&subject.object.meta));
            let request = v1::ListLoadBalancersRequest {
                owner,
                namespace,
                kubeconfig_secret,
                ..Default::default()
            };
            match self.client.list(request).await {
                Ok(balancers) => row.forecast.note_deferred(&balancers),
                Err(error) => row.forecast.note(&error.reason, error.message),
            }
        }
        let services = self.tenants.services(&self.client, member, &mut row.forecast);
        row.tenant_services = Box::pin(services).await?;
        row.serves_tenant = is_on(&subject.object.meta, TENANT_SERVICES);
        Ok(row)
    }

    /// `None` for a local run without a Secret, which would check the user's credentials and not
    /// the server's.
    async fn access(
        &self,
        member: Member<'_>,
        secret: Option<v1::SecretRef>,
        namespace: String,
        request: v1::CheckCredentialsRequest,
    ) -> Result<Option<Account>, CallError> {
        if secret.is_none() && self.is_local {
            return Ok(None);
        }
        // The owner's namespace decides what it may use. Its name does not.
        let owner = v1::Owner { name: "any".into(), ..member.subject.owner() };
        let target = v1::LoadBalancerRef {
            owner: Some(owner),
            name: "any".into(),
            namespace,
            kubeconfig_secret: secret.clone(),
        };
        let request = v1::CheckCredentialsRequest { r#ref: Some(target), ..request };
        let cell = self.results.lock().entry(request.clone()).or_default().clone();
        let reply = cell.get_or_init(|| self.client.check_credentials(request)).await;
        Ok(Some(Account::new(secret.as_ref(), reply.clone()?)))
    }

    /// Sends what the controller would send, as a dry run.
    async fn dry_run(&self, member: Member<'_>) -> Result<Forecast, CallError> {
        let subject = member.subject;
        let intent = match Intent::new(subject, member.control_plane_kind()) {
            Ok(intent) => intent,
            Err(problems) => {
                return Ok(
                    Outcome::Refused.because("INVALID_OPTION", format!("Correct {problems}."))
                );
            }
        };
        if let Some(name) = &intent.options.existing_service {
            let request =
                v1::GetEndpointRequest { allow_absent: false, backends: false, ..subject.get() };
            self.client.get(request).await?;
            return Ok(Forecast::of_users_service(&member.manager(), name));
        }
        let request = v1::EnsureLoadBalancerRequest {
            dry_run: true,
            backends: false,
            ..intent.ensure(subject.placement())
        };
        Ok(Forecast::of_dry_run(subject.object.endpoint(), &self.client.ensure(request).await?))
    }
}

fn failed(error: CallError) -> Result<Forecast, CallError> {
    if stops_the_command(&error) {
        return Err(error);
    }
    let outcome = if error.is_outage() { Outcome::Unknown } else { Outcome::Refused };
    Ok(outcome.because(&error.reason, error.message))
}
