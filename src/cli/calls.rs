//! `ensure`, `get`, `list`, `watch`, `delete` and `prune`.

use std::time::Duration;

use anyhow::{Context, ensure};

use super::{
    Exit, args,
    connection::Invocation,
    output::{self, Format, WARN},
    progress::{follow, wait_while},
};
use crate::{
    api::{client::Client, v1},
    capi::orphans,
    model::text::plain,
    survey::fleet::credentials_name,
};

/// Waits for the address of a pending load balancer, if asked to.
async fn wait_for_address(
    client: &Client,
    target: &v1::LoadBalancerRef,
    balancer: &mut v1::LoadBalancer,
    wait: Option<Duration>,
) -> anyhow::Result<Exit> {
    let Some(wait) = wait else { return Ok(Exit::Done) };
    if balancer.state() == v1::State::Pending
        && let Some(last) = wait_while(client, target, v1::State::Pending, wait).await?
    {
        *balancer = last;
    }
    Ok(match balancer.state() {
        v1::State::Ready => Exit::Done,
        v1::State::Absent => Exit::NotFound,
        _ => Exit::NotWorking,
    })
}

pub async fn ensure(args: args::Ensure) -> anyhow::Result<Exit> {
    let connection = &args.named.common.connection;
    let target = args.named.choose_own().await?;
    let client = connection.writer(target.kubeconfig_secret.as_ref()).await?;
    let request = v1::EnsureLoadBalancerRequest {
        r#ref: Some(target.clone()),
        spec: Some(args.spec.try_into()?),
        adopt: args.adopt,
        reclaim: args.reclaim,
        dry_run: args.dry_run,
        ..Default::default()
    };
    let wait = if args.dry_run { None } else { args.wait.wait };
    let started = std::time::Instant::now();
    let mut reply = client.ensure(request.clone()).await?;
    if let Some(wait) = wait
        && let Some(balancer) = &reply.load_balancer
        && balancer.state() == v1::State::Deleting
    {
        wait_while(&client, &target, v1::State::Deleting, wait).await?;
        reply = client.ensure(request).await?;
    }
    for warning in &reply.warnings {
        anstream::eprintln!("{WARN}warning:{WARN:#} {}", plain(warning));
    }
    let left = wait.map(|wait| wait.saturating_sub(started.elapsed()));
    let exit =
        wait_for_address(&client, &target, reply.load_balancer.get_or_insert_default(), left)
            .await?;
    connection.output.print("EnsureLoadBalancerResponse", &reply, || {
        let balancer = reply.load_balancer.clone().unwrap_or_default();
        let outcome = reply
            .outcome()
            .as_str_name()
            .trim_start_matches("ENSURE_OUTCOME_")
            .to_ascii_lowercase();
        let changed = if reply.changed_fields.is_empty() {
            String::new()
        } else {
            plain(&format!(": {}", reply.changed_fields.join(", ")))
        };
        let summary = format!(
            "Service {} {outcome}{}{changed}\n",
            balancer.service_text(),
            dry_run_note(args.dry_run)
        );
        if args.dry_run { summary } else { summary + &output::details(&balancer) }
    })?;
    Ok(exit)
}

fn dry_run_note(dry_run: bool) -> &'static str {
    if dry_run { " (dry run)" } else { "" }
}

pub async fn get(args: args::Get) -> anyhow::Result<Exit> {
    let connection = &args.named.common.connection;
    let chosen = args.named.choose().await?;
    let client = connection.reader(chosen.target.kubeconfig_secret.as_ref()).await?;
    let mut balancer = client.get(chosen.get()).await?;
    let exit =
        wait_for_address(&client, &chosen.found_at(&balancer), &mut balancer, args.wait.wait)
            .await?;
    connection.output.print("LoadBalancer", &balancer, || output::details(&balancer))?;
    Ok(exit)
}

pub async fn list(args: args::List, invocation: &Invocation) -> anyhow::Result<Exit> {
    let connection = &args.common.connection;
    let request = args.request().await?;
    let secret = request.kubeconfig_secret.clone();
    let load_balancers = connection.reader(secret.as_ref()).await?.list(request).await?;
    let reply = v1::ListLoadBalancersResponse { load_balancers, next_page_token: String::new() };
    if reply.load_balancers.is_empty() && connection.output == Format::Table {
        anstream::eprintln!("No load balancers found.");
    } else {
        connection
            .output
            .print("ListLoadBalancersResponse", &reply, || output::table(&reply.load_balancers))?;
    }
    if args.all_namespaces {
        anstream::eprintln!(
            "{WARN}note:{WARN:#} This is only one infra cluster: {}{}. `{}` shows them all.",
            if secret.is_some() { "that of " } else { "" },
            credentials_name(secret.as_ref()),
            invocation.command(&["status", "-A"])
        );
    }
    Ok(Exit::Done)
}

pub async fn watch(args: args::Named) -> anyhow::Result<Exit> {
    let mut last = None;
    let connection = &args.common.connection;
    let chosen = args.choose().await?;
    let client = connection.reader(chosen.target.kubeconfig_secret.as_ref()).await?;
    let target = chosen.resolve(&client).await?;
    follow(&client, &target, |balancer| {
        // The stream also reports changes that are not printed, which would repeat the line.
        let shown = Some(v1::LoadBalancer {
            version: String::new(),
            published_address: None,
            ..balancer.clone()
        });
        if last != shown {
            connection.output.print("LoadBalancer", &balancer, || output::line(&balancer))?;
        }
        last = shown;
        Ok(true)
    })
    .await?;
    Ok(Exit::Done)
}

pub async fn delete(args: args::Delete) -> anyhow::Result<Exit> {
    let connection = &args.named.common.connection;
    let target = args.named.choose_own().await?;
    let client = connection.writer(target.kubeconfig_secret.as_ref()).await?;
    let request = v1::DeleteLoadBalancerRequest {
        r#ref: Some(target.clone()),
        keep_service: args.keep_service,
        delete_empty_namespace: args.delete_namespace,
        dry_run: args.dry_run,
        ..Default::default()
    };
    let mut reply = client.delete(request.clone()).await?;
    if let Some(wait) = args.wait.wait
        && reply.outcome() == v1::DeleteOutcome::Deleting
    {
        wait_while(&client, &target, v1::State::Deleting, wait).await?;
        // The placement protects a new Service that has been created under this name meanwhile.
        reply = client
            .delete(v1::DeleteLoadBalancerRequest { placement: Some(reply.placement), ..request })
            .await?;
        if reply.outcome() != v1::DeleteOutcome::Deleting {
            reply.set_outcome(v1::DeleteOutcome::Deleted);
        }
    }
    let (words, exit) = match reply.outcome() {
        v1::DeleteOutcome::Deleting => (
            "is being deleted",
            if args.wait.wait.is_some() { Exit::NotWorking } else { Exit::Done },
        ),
        v1::DeleteOutcome::Absent => ("does not exist", Exit::Done),
        v1::DeleteOutcome::NotOwned if !reply.findings.is_empty() => {
            ("was left alone", Exit::NotFound)
        }
        v1::DeleteOutcome::NotOwned => {
            ("is not this owner's, and was left alone; see --owner", Exit::NotFound)
        }
        v1::DeleteOutcome::Released => ("released", Exit::Done),
        _ => ("deleted", Exit::Done),
    };
    let summary =
        format!("Load balancer {} {words}{}\n", plain(&target.name), dry_run_note(args.dry_run));
    connection.output.print("DeleteLoadBalancerResponse", &reply, || {
        summary + &output::findings(&reply.findings)
    })?;
    Ok(exit)
}

pub async fn prune(args: args::Prune) -> anyhow::Result<Exit> {
    let common = &args.common;
    let connection = &common.connection;
    let owner = common.owner(connection.namespace().await?, "");
    let target = v1::LoadBalancerRef {
        name: owner.name.clone(),
        owner: Some(owner.clone()),
        namespace: common.infra_namespace(),
        kubeconfig_secret: common.secret(),
    };
    let client = connection.writer(target.kubeconfig_secret.as_ref()).await?;
    // Taken before the check that the owner is gone, so that the prune skips a recreated owner's Services.
    let request = v1::GetEndpointRequest {
        r#ref: Some(target.clone()),
        allow_absent: true,
        placement: Some(String::new()),
        ..Default::default()
    };
    let placement = client.get(request).await?.placement;
    // Refuses while the InfraCluster exists, since the controller manages its load balancers.
    if let Some(adapter) = orphans::adapter_of(&owner) {
        let shown = format!("{} {}/{}", adapter.kind.name, owner.namespace, owner.name);
        let gone = async {
            anyhow::Ok(
                orphans::gone(connection.management().await?, &owner.namespace, &[&owner]).await?,
            )
        };
        let gone = gone.await.with_context(|| format!("cannot tell whether the {shown} exists"))?;
        ensure!(
            gone.contains(&owner),
            "the {shown} exists, so its load balancers are no orphans. Edit or delete that object instead."
        );
    }
    let request = v1::PruneLoadBalancersRequest {
        owner: target.owner,
        namespace: target.namespace,
        kubeconfig_secret: target.kubeconfig_secret,
        keep: args.keep,
        placement: Some(placement),
        dry_run: args.dry_run,
        ..Default::default()
    };
    let reply = client.prune(request).await?;
    connection.output.print("PruneLoadBalancersResponse", &reply, || {
        let is_done = reply.outcome() != v1::DeleteOutcome::Deleting;
        let words = if is_done { "deleted" } else { "is being deleted" };
        let note = dry_run_note(args.dry_run);
        let line = |name: &String| format!("Load balancer {} {words}{note}", plain(name));
        let mut lines: Vec<_> = reply.names.iter().map(line).collect();
        if lines.is_empty() {
            lines.push("This owner has no load balancer to delete there.".into());
        }
        lines.join("\n") + "\n" + &output::findings(&reply.findings)
    })?;
    Ok(Exit::Done)
}
