//! `status`: every cluster's load balancers, on whatever infra cluster, worst first.
//!
//! `fleet` reads the objects, and `survey` their Services as `plan` lays out. `verdict` judges each,
//! `rows` puts the two together, and `print` shows them.

mod plan;
mod print;
mod rows;
mod survey;
mod verdict;

use std::collections::{BTreeSet, HashSet};

use clap::Args;
use k8s_openapi::jiff::Timestamp;

use self::{print::StatusOutput, survey::Survey};
use super::{
    Exit, args,
    connection::{Invocation, ScopeArgs},
    fleet::Fleet,
    progress::Spinner,
};
use crate::{api::client::Client, capi::orphans, server::local::Confinement};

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
    let fleet = Fleet::read(api, &namespace).await?;
    let members = fleet.members();
    let client = if scope.is_local() {
        let secrets = members.iter().flat_map(|member| member.secrets()).chain(further.clone());
        let shared: BTreeSet<_> = secrets.map(|secret| secret.namespace).collect();
        connection.local_client(Confinement::None, Vec::from_iter(shared)).await?
    } else {
        Client::new(connection.remote.clone(), 1)?
    };
    let survey = Survey::take(&client, &progress, &namespace, &members, further).await?;

    let mut problems = [fleet.problems.clone(), survey.problems.clone()].concat();
    let suspects = rows::suspects(&members, &survey);
    let gone = orphans::gone(api, &namespace, &suspects).await.unwrap_or_else(|failure| {
        problems.push(format!("Cannot tell which load balancers are orphans: {failure}"));
        HashSet::new()
    });
    drop(progress);

    let now = Timestamp::now();
    let mut rows = rows::of_members(&members, &survey, now);
    rows.extend(rows::of_orphans(&survey, &gone, invocation, scope.is_local()));
    let report = StatusOutput::new(rows, problems);
    connection.output.show(&report, || report.text(&namespace, now))?;
    Ok(if report.needs_attention() { Exit::NotWorking } else { Exit::Done })
}
