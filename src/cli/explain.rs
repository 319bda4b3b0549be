//! `explain`: the chain from credentials to backends, with the broken link marked.

mod chain;

use self::chain::{Chain, Link, Mark};
use super::{
    Exit,
    args::Named,
    choose::cluster_of,
    output::{BAD, DIM, GOOD, WARN},
};
use crate::{api::v1, capi::Subject};

pub async fn run(args: Named) -> anyhow::Result<Exit> {
    let connection = &args.common.connection;
    let chosen = args.choose().await?;
    let client = connection.reader(chosen.target.kubeconfig_secret.as_ref()).await?;
    // An error is ignored here, since the calls below hit it too and the chain shows it.
    let target = &chosen.resolve(&client).await.unwrap_or_else(|_| chosen.target.clone());
    // A Get can be answered from a watch, which stays open after its credentials are revoked.
    let gateway = chosen.subject().and_then(Subject::valid_gateway).unwrap_or_default();
    let (credentials, reply) = tokio::join!(
        client.check_credentials(v1::CheckCredentialsRequest {
            r#ref: Some(target.clone()),
            gateway,
            with_hostnames: false,
        }),
        client.get(v1::GetEndpointRequest { explain: true, ..chosen.get() }),
    );
    let source = match &target.kubeconfig_secret {
        Some(secret) => format!("Secret {}", secret.name),
        None if connection.reads_locally() => "your kubeconfig".into(),
        None => "the server's own".into(),
    };
    let mut chain = Chain::new(&source, &credentials, &reply)?;
    if let Some(subject) = chosen.subject() {
        chain.add_reported_problem(subject);
        let cluster = cluster_of(connection.management().await?, subject).await;
        chain.add_probe(subject, &cluster, reply.as_ref().ok());
    } else if target.kubeconfig_secret.is_none() {
        chain.suggest_cluster(&args.name);
    }
    let links = chain.into_links();
    connection.output.show(&links, || draw(&links))?;
    let is_broken = links.iter().any(|link| link.status == Mark::Broken);
    Ok(if is_broken { Exit::NotWorking } else { Exit::Done })
}

fn draw(links: &[Link]) -> String {
    let mut lines = Vec::new();
    for link in links {
        let (style, sign) = match link.status {
            Mark::Unchecked => (DIM, '·'),
            Mark::Ok => (GOOD, '✓'),
            Mark::Warning => (WARN, '!'),
            Mark::Broken => (BAD, '✗'),
        };
        let is_blank = link.status == Mark::Unchecked && link.summary.is_empty();
        let summary = if is_blank { "not checked" } else { &link.summary };
        lines.push(format!("{style}{sign}{style:#} {:12} {summary}", link.link).trim_end().into());
        for note in &link.findings {
            lines.push(format!("│   {style}{}{style:#}: {}", note.reason, note.message));
            if !note.remedy.is_empty() {
                lines.push(format!("│   Remedy: {}", note.remedy));
            }
        }
    }
    lines.join("\n") + "\n"
}
