//! `check`: what each cluster's credentials lack, and what infralb would do to its Service.
//!
//! It makes only dry runs. `forecast` reads their replies, `rbac` turns what is missing into
//! manifests, and `print` shows both.

mod extras;
mod forecast;
mod print;
mod rbac;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, ensure};
use clap::Args;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::{
    forecast::{Forecast, Outcome},
    print::{CheckOutput, Row},
    rbac::{Account, Grant},
};
use super::{
    Exit,
    connection::{Invocation, ScopeArgs},
    fleet::{Fleet, Manager, Member, stops_the_command},
    output,
    progress::Spinner,
};
use crate::{
    api::{client::Client, status::CallError, v1},
    capi::{Intent, Placement, TENANT_OWNER},
    k8s::{Key, Record},
    model::flag,
    server::local::Confinement,
};

/// Dry runs pass through admission, so they are kept to what a controller would send.
const PARALLEL_CLUSTERS: usize = 32;

#[derive(Args)]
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
}

type Tried = Result<v1::CheckCredentialsResponse, CallError>;

struct Checker {
    client: Client,
    is_local: bool,
    /// See [`extras::left_behind`].
    with_extras: HashSet<Key>,
    /// Clusters that share their credentials and their infra namespace share one call.
    tried: Mutex<HashMap<v1::CheckCredentialsRequest, Arc<OnceCell<Tried>>>>,
}

pub async fn run(args: Check, invocation: &Invocation) -> anyhow::Result<Exit> {
    let Check { policy, shared_secret_namespace, rbac, scope } = args;
    let connection = &scope.connection;
    let is_local = scope.is_local() || policy.is_some() || !shared_secret_namespace.is_empty();
    let client = if is_local {
        let confinement = Confinement::AsInstalled(policy.as_deref());
        connection.local_client(confinement, shared_secret_namespace).await?
    } else {
        Client::new(connection.remote.clone(), 1)?
    };
    let namespace = scope.namespace().await?;
    let progress = Spinner::start("Listing the clusters")?;
    let fleet = Fleet::read(connection.management().await?, &namespace).await?;
    let members = fleet.members();
    let with_extras = extras::left_behind(connection.management().await?, &namespace).await;
    let with_extras = with_extras.context("cannot list the Deployments")?;
    let checker = Checker { client, is_local, with_extras, tried: Mutex::default() };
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
        let placement = match (member.manager(), member.cluster, subject.placement()) {
            (Manager::Other(_), ..) => Err("another program manages it"),
            _ if subject.object.meta.is_deleting() => Err("it is being deleted"),
            (_, Some(_), Some(placement)) => Ok(placement),
            _ => Err("no Cluster owns it"),
        };
        let control_plane =
            placement.iter().map(|place| (member.secret(), place.namespace.clone()));
        let mut places: Vec<_> = control_plane.chain(tenants.clone()).collect();
        places.dedup();
        // The first place is the control plane's, which alone can be behind a gateway.
        let mut gateway = if placement.is_ok() { subject.valid_gateway() } else { None };
        for (secret, namespace) in places {
            match self.access(member, secret, namespace, gateway.take().unwrap_or_default()).await {
                Ok(access) => row.credentials.extend(access),
                Err(error) => {
                    ensure!(
                        error.code != tonic::Code::Unimplemented,
                        "this server cannot check credentials. Upgrade it, or give --local."
                    );
                    row.forecast = failed(error)?;
                    return Ok(row);
                }
            }
        }
        row.forecast = match placement {
            Ok(placement) => self.dry_run(member, placement).await.or_else(failed)?,
            Err(why) => Outcome::Skipped.because("", why),
        };
        if row.forecast.outcome != Outcome::Skipped
            && member.cluster.is_some_and(|cluster| self.with_extras.contains(&cluster.key()))
        {
            row.forecast.note(extras::REASON, extras::MESSAGE.into());
        }
        if let Some((kubeconfig_secret, namespace)) = tenants {
            let owner = Some(v1::Owner { kind: TENANT_OWNER.into(), ..subject.owner() });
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
        Ok(row)
    }

    /// `None` where the credentials would be the user's here, and the server's once it is installed.
    async fn access(
        &self,
        member: Member<'_>,
        secret: Option<v1::SecretRef>,
        namespace: String,
        gateway: String,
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
        let request = v1::CheckCredentialsRequest { r#ref: Some(target), gateway };
        let cell = self.tried.lock().entry(request.clone()).or_default().clone();
        let reply = cell.get_or_init(|| self.client.check_credentials(request)).await;
        Ok(Some(Account::new(secret.as_ref(), reply.clone()?)))
    }

    /// Sends what the controller would send, as a dry run.
    async fn dry_run(
        &self,
        member: Member<'_>,
        placement: Placement,
    ) -> Result<Forecast, CallError> {
        let subject = member.subject;
        let intent = match Intent::new(subject, member.control_plane_kind()) {
            Ok(intent) => intent,
            Err(problems) => {
                return Ok(
                    Outcome::Refused.because("INVALID_OPTION", format!("Correct {problems}."))
                );
            }
        };
        let placement = intent.options.placement.clone().unwrap_or(placement);
        if placement.existing {
            let request = v1::GetEndpointRequest {
                allow_absent: false,
                backends: false,
                ..subject.get(&placement)
            };
            self.client.get(request).await?;
            return Ok(Forecast::of_users_service(&member.manager(), &placement.service));
        }
        let request = v1::EnsureLoadBalancerRequest {
            dry_run: true,
            backends: false,
            ..intent.ensure(&placement)
        };
        Ok(Forecast::of_dry_run(subject, &self.client.ensure(request).await?))
    }
}

fn failed(error: CallError) -> Result<Forecast, CallError> {
    if stops_the_command(&error) {
        return Err(error);
    }
    let outcome = if error.is_outage() { Outcome::Unknown } else { Outcome::Refused };
    Ok(outcome.because(&error.reason, error.message))
}
