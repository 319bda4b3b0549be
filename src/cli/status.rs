//! `status`: every cluster's load balancers, on whatever infra cluster, worst first.

mod print;

use std::collections::{BTreeSet, HashSet};

use clap::Args;
use k8s_openapi::jiff::Timestamp;

use self::print::StatusOutput;
use super::{
    Exit, args,
    connection::{Invocation, ScopeArgs},
};
use crate::{
    api::client::Client,
    capi::orphans,
    controller,
    k8s::Refresh,
    server::local::Confinement,
    survey::{
        coverage::Coverage,
        fleet::{Fleet, Manager},
        listing::Survey,
        rows,
        spinner::Spinner,
        tenants,
    },
};

#[derive(Args)]
pub struct Status {
    /// Also look for orphans with this kubeconfig Secret, which no cluster names any more
    #[arg(long, env = "INFRALB_SECRET", value_name = "[NAMESPACE/]NAME", value_delimiter = ',')]
    secret: Vec<String>,
    #[command(flatten)]
    scope: ScopeArgs,
}

pub async fn run(args: Status, invocation: &Invocation) -> anyhow::Result<Exit> {
    let Status { secret, scope } = &args;
    let connection = &scope.connection;
    let namespace = scope.namespace().await?;
    let api = connection.management().await?;
    let current = connection.namespace().await?;
    let further: Vec<_> = secret.iter().map(|text| args::secret(text, &current)).collect();

    let progress = Spinner::start("Listing the clusters")?;
    let (fleet, coverage) =
        tokio::join!(Fleet::read(api, &namespace), Coverage::read(api, &namespace));
    let fleet = fleet?;
    let members = fleet.members();
    let secrets = || members.iter().flat_map(|member| member.secrets()).chain(further.clone());
    let client = if scope.is_local() {
        let shared: BTreeSet<_> = secrets().map(|secret| secret.namespace).collect();
        connection.local_client(Confinement::None, Vec::from_iter(shared), Refresh::Never).await?
    } else {
        Client::new(connection.remote.clone(), 1)?
    };
    let survey = Survey::take(&client, &progress, &namespace, &members, further.clone()).await?;
    let readings = tenants::read(api, &progress, &members).await;

    let mut problems = [fleet.problems.clone(), survey.problems.clone()].concat();
    let suspects = rows::suspects(&members, &survey);
    let gone = orphans::gone(api, &namespace, &suspects).await.unwrap_or_else(|failure| {
        problems.push(format!("Cannot tell which load balancers are orphans: {failure}"));
        HashSet::new()
    });
    drop(progress);

    let now = Timestamp::now();
    let mut rows = rows::of_members(&members, &survey, now);
    let mut managed = members.iter().filter(|member| member.manager() == Manager::Infralb);
    if managed.any(|member| {
        coverage.runs(controller::NAME, &member.subject.object.meta.namespace, now) == Some(false)
    }) {
        problems.push(format!("No controller has renewed the Lease {} for a minute, so edits and deletions wait. Check its pods.", controller::NAME));
    }
    rows.extend(rows::of_tenants(&members, &survey, readings, &coverage, now));
    let local: &[&str] = if scope.is_local() { &["--local"] } else { &[] };
    rows.extend(rows::of_orphans(&survey, &gone, |words| {
        invocation.command(&[words, local].concat())
    }));
    let report = StatusOutput::new(rows, problems, coverage.unchecked(secrets()));
    connection.output.show(&report, || report.text(&namespace, now))?;
    Ok(if report.needs_attention() { Exit::NotWorking } else { Exit::Done })
}
