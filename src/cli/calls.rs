//! `ensure`, `get`, `list`, `watch` and `delete`.

use std::time::Duration;

use super::{
    Exit, args,
    output::{self, Format, WARN},
    progress::{follow, wait_while},
};
use crate::{
    api::{client::Client, v1},
    model::text::plain,
};

/// Waits for the address of a pending load balancer, if asked to.
async fn settle(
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
    let (client, target) = (args.named.common.client()?, args.named.choose_own().await?);
    let request = v1::EnsureLoadBalancerRequest {
        r#ref: Some(target.clone()),
        spec: Some(args.spec.into()),
        adopt: args.adopt,
        dry_run: args.dry_run,
        ..Default::default()
    };
    let (wait, started) = (args.wait.wait.filter(|_| !args.dry_run), std::time::Instant::now());
    let mut reply = client.ensure(request.clone()).await?;
    if let Some(wait) = wait.filter(|_| {
        reply.load_balancer.as_ref().is_some_and(|balancer| balancer.state() == v1::State::Deleting)
    }) {
        wait_while(&client, &target, v1::State::Deleting, wait).await?;
        reply = client.ensure(request).await?;
    }
    for warning in &reply.warnings {
        anstream::eprintln!("{WARN}warning:{WARN:#} {}", plain(warning));
    }
    let left = wait.map(|wait| wait.saturating_sub(started.elapsed()));
    let exit = settle(&client, &target, reply.load_balancer.get_or_insert_default(), left).await?;
    args.named.common.output.print("EnsureLoadBalancerResponse", &reply, || {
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
            output::service(&balancer),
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
    let (client, chosen) = (args.named.common.client()?, args.named.choose().await?);
    let request = v1::GetEndpointRequest {
        r#ref: Some(chosen.target.clone()),
        published_address: chosen.published.map(Into::into),
        ..Default::default()
    };
    let mut balancer = client.get(request).await?.load_balancer.unwrap_or_default();
    let exit = settle(&client, &chosen.target, &mut balancer, args.wait.wait).await?;
    args.named.common.output.print("LoadBalancer", &balancer, || output::details(&balancer))?;
    Ok(exit)
}

pub async fn list(args: args::List) -> anyhow::Result<Exit> {
    let load_balancers = args.common.client()?.list(args.request().await?).await?;
    if load_balancers.is_empty() && args.common.output == Format::Table {
        anstream::eprintln!("No load balancers found.");
        return Ok(Exit::Done);
    }
    let reply = v1::ListLoadBalancersResponse { load_balancers, next_page_token: String::new() };
    args.common
        .output
        .print("ListLoadBalancersResponse", &reply, || output::table(&reply.load_balancers))?;
    Ok(Exit::Done)
}

pub async fn watch(args: args::Named) -> anyhow::Result<Exit> {
    let mut last = None;
    follow(&args.common.client()?, &args.choose().await?.target, |balancer| {
        // The stream also tells of changes to the Service that do not show here.
        let shown = Some(v1::LoadBalancer {
            version: String::new(),
            published_address: None,
            ..balancer.clone()
        });
        if last != shown {
            args.common.output.print("LoadBalancer", &balancer, || output::line(&balancer))?;
        }
        last = shown;
        Ok(true)
    })
    .await?;
    Ok(Exit::Done)
}

pub async fn delete(args: args::Delete) -> anyhow::Result<Exit> {
    let (client, target) = (args.named.common.client()?, args.named.choose_own().await?);
    let request = v1::DeleteLoadBalancerRequest {
        r#ref: Some(target.clone()),
        keep_service: args.keep_service,
        delete_empty_namespace: args.delete_namespace,
        dry_run: args.dry_run,
        ..Default::default()
    };
    if args.dry_run {
        require_dry_run(&client, &target).await?;
    }
    let mut reply = client.delete(request.clone()).await?;
    if let Some(wait) = args.wait.wait.filter(|_| reply.outcome() == v1::DeleteOutcome::Deleting) {
        wait_while(&client, &target, v1::State::Deleting, wait).await?;
        reply = client.delete(request).await?;
        if reply.outcome() == v1::DeleteOutcome::Absent {
            reply.set_outcome(v1::DeleteOutcome::Deleted);
        }
    }
    let (words, exit) = match reply.outcome() {
        v1::DeleteOutcome::Deleting => (
            "is being deleted",
            if args.wait.wait.is_some() { Exit::NotWorking } else { Exit::Done },
        ),
        v1::DeleteOutcome::Absent => ("does not exist", Exit::Done),
        v1::DeleteOutcome::NotOwned => {
            ("is not this owner's, and was left alone; see --owner", Exit::NotFound)
        }
        v1::DeleteOutcome::Released => ("released", Exit::Done),
        _ => ("deleted", Exit::Done),
    };
    let summary =
        format!("Load balancer {} {words}{}\n", plain(&target.name), dry_run_note(args.dry_run));
    args.named.common.output.print("DeleteLoadBalancerResponse", &reply, || {
        summary + &output::findings(&reply.findings)
    })?;
    Ok(exit)
}

/// A server of the first release would ignore `dry_run`, and delete.
async fn require_dry_run(client: &Client, target: &v1::LoadBalancerRef) -> anyhow::Result<()> {
    let request = v1::GetEndpointRequest {
        r#ref: Some(target.clone()),
        allow_absent: true,
        ..Default::default()
    };
    let reply = client.get(request).await?;
    anyhow::ensure!(
        !reply.create_token.is_empty(),
        "this server has no dry run for delete. Upgrade it."
    );
    Ok(())
}
