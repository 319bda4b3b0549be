//! The two commands that the Helm chart runs as Jobs.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{Exit, kubeconfig, output};
use crate::{
    capi::ADAPTERS,
    k8s::{Api, Kind, Meta, Mode, Source},
    model::{KEY_PREFIX, flag, text::plain},
};

#[derive(Args)]
pub struct InitTls {
    /// The Secret to make, in the kubeconfig's namespace
    #[arg(long, env = "INFRALB_SECRET", value_name = "NAME")]
    secret: String,
    /// A name under which the server is reached; may be repeated
    #[arg(
        long,
        env = "INFRALB_DNS_NAME",
        value_name = "NAME",
        value_delimiter = ',',
        required = true
    )]
    dns_name: Vec<String>,
    #[command(flatten)]
    management: ManagementArgs,
}

#[derive(Args)]
pub struct PreUninstall {
    /// Look only in this namespace; may be repeated [default: all]
    #[arg(long, env = "INFRALB_NAMESPACE", value_delimiter = ',', value_parser = flag::namespace)]
    namespace: Vec<String>,
    #[command(flatten)]
    management: ManagementArgs,
}

#[derive(Args)]
struct ManagementArgs {
    /// The management cluster's kubeconfig [default: the usual Kubernetes rules]
    #[arg(long, env = "INFRALB_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl ManagementArgs {
    /// Also returns the kubeconfig's default namespace.
    async fn connect(&self) -> anyhow::Result<(Api, String)> {
        let config = kubeconfig::load(self.kubeconfig.as_deref(), None).await?;
        let namespace = config.default_namespace.clone();
        Ok((Api::new(config).map_err(anyhow::Error::from_boxed)?, namespace))
    }
}

pub async fn init_tls(args: InitTls) -> anyhow::Result<Exit> {
    let (api, namespace) = args.management.connect().await?;
    let data = certificates(args.dns_name).context("cannot make a certificate for --dns-name")?;
    let secret =
        json!({"metadata": {"name": args.secret}, "type": "kubernetes.io/tls", "stringData": data});
    let name = plain(&format!("the Secret {namespace}/{}", args.secret));
    match api.create::<IgnoredAny>(&Kind::SECRET.all(&namespace), &secret, Mode::Store).await {
        Ok(_) => output::print(&format!("Made {name}.\n"))?,
        Err(failure) if failure.code() == Some(409) => output::print(&format!("Kept {name}.\n"))?,
        Err(failure) => return Err(failure).context(format!("cannot create {name}")),
    }
    Ok(Exit::Done)
}

/// The CA's key is thrown away, so it signs nothing else. Neither certificate expires.
fn certificates(names: Vec<String>) -> Result<Value, rcgen::Error> {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.distinguished_name.push(DnType::CommonName, "infralb CA");
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
    let mut leaf = CertificateParams::new(names)?;
    leaf.distinguished_name.push(DnType::CommonName, "infralb");
    let key = KeyPair::generate()?;
    let leaf = leaf.signed_by(&key, &ca)?;
    Ok(json!({"ca.crt": ca.pem(), "tls.crt": leaf.pem(), "tls.key": key.serialize_pem()}))
}

#[derive(Deserialize)]
struct Object {
    metadata: Meta,
}

pub async fn pre_uninstall(mut args: PreUninstall) -> anyhow::Result<Exit> {
    let (api, _) = args.management.connect().await?;
    if args.namespace.is_empty() {
        args.namespace.push(String::new());
    }
    let mut held = Vec::new();
    for kind in ADAPTERS.map(|adapter| adapter.kind) {
        for namespace in &args.namespace {
            let objects = match api.list(&Source::new(kind, namespace).only_metadata()).await {
                Err(failure) if failure.is_unserved() => continue,
                objects => objects.with_context(|| format!("cannot list the {}s", kind.name))?,
            };
            for Object { metadata } in objects {
                let mut ours = metadata.finalizers.to_vec();
                ours.retain(|finalizer| finalizer.starts_with(KEY_PREFIX));
                if !ours.is_empty() {
                    let finalizers = ours.join(", ");
                    held.push(format!("  {} {} ({finalizers})\n", kind.name, metadata.key()));
                }
            }
        }
    }
    if held.is_empty() {
        output::print("No cluster depends on infralb.\n")?;
        return Ok(Exit::Done);
    }
    output::print(&format!(
        "Without infralb, the deletion of these would be stuck on its finalizers:\n{}\
         Hand each back or delete it first. For infralb.io/tenant-services, remove that option and set \
         infralb.io/hand-back. Their load balancers keep working either way.\n",
        held.concat()
    ))?;
    Ok(Exit::NotWorking)
}
