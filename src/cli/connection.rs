//! The flags of every command that calls the server, and the clients that they describe.

use std::path::{Path, PathBuf};

use clap::{ArgMatches, Args, builder::BoolishValueParser, parser::ValueSource};
use tokio::sync::OnceCell;

use super::{kubeconfig, output::Format};
use crate::{
    api::{Remote, client::Client, v1},
    k8s::{Api, Refresh},
    model::{flag, text::plain},
    server::local::{self, Confinement},
};

#[derive(Args)]
pub struct ConnectionArgs {
    /// The namespace in the management cluster [default: the kubeconfig's, else `default`]
    #[arg(short, long, env = "INFRALB_NAMESPACE", value_parser = flag::namespace)]
    namespace: Option<String>,
    /// The format of the output
    #[arg(short, long, env = "INFRALB_OUTPUT", default_value = "table", ignore_case = true)]
    pub output: Format,
    /// The management cluster's kubeconfig [default: the usual Kubernetes rules]
    #[arg(long, env = "INFRALB_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "INFRALB_CONTEXT", value_name = "NAME")]
    context: Option<String>,
    /// Run the server inside this command, with your kubeconfig, and ignore --server
    #[arg(long, env = "INFRALB_LOCAL", value_parser = BoolishValueParser::new())]
    local: bool,
    #[command(flatten)]
    pub remote: Remote,
    /// Made once, since a kubeconfig can run a program that asks the user to log in.
    #[arg(skip)]
    management: OnceCell<Api>,
}

/// The flags of the commands that read the Cluster API objects of one namespace, or of all.
#[derive(Args)]
pub struct ScopeArgs {
    /// Look in every namespace of the management cluster
    #[arg(short = 'A', long, env = "INFRALB_ALL_NAMESPACES", value_parser = BoolishValueParser::new())]
    pub all_namespaces: bool,
    #[command(flatten)]
    pub connection: ConnectionArgs,
}

impl ConnectionArgs {
    async fn config(&self) -> anyhow::Result<kube::Config> {
        kubeconfig::load(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }

    pub async fn management(&self) -> anyhow::Result<&Api> {
        let connect = async || Api::new(self.config().await?).map_err(anyhow::Error::from_boxed);
        self.management.get_or_try_init(connect).await
    }

    pub async fn namespace(&self) -> anyhow::Result<String> {
        if let Some(namespace) = &self.namespace {
            return Ok(namespace.clone());
        }
        match self.config().await {
            // A caller needs no kubeconfig, unless it names one.
            Err(_) if self.kubeconfig.is_none() && self.context.is_none() => Ok("default".into()),
            config => Ok(config?.default_namespace),
        }
    }

    /// Whether a command that only reads runs the server inside itself.
    pub fn reads_locally(&self) -> bool {
        self.local || !self.remote.is_named()
    }

    /// A client for reads with `secret`.
    pub async fn reader(&self, secret: Option<&v1::SecretRef>) -> anyhow::Result<Client> {
        self.connect(self.reads_locally(), secret).await
    }

    /// A client for writes with `secret`. Only `--local` makes one that bypasses the server's policy.
    pub async fn writer(&self, secret: Option<&v1::SecretRef>) -> anyhow::Result<Client> {
        self.connect(self.local, secret).await
    }

    async fn connect(
        &self,
        is_local: bool,
        secret: Option<&v1::SecretRef>,
    ) -> anyhow::Result<Client> {
        if !is_local {
            return Client::new(self.remote.clone(), 1);
        }
        let shared = Vec::from_iter(secret.map(|secret| secret.namespace.clone()));
        self.local_client(Confinement::None, shared, Refresh::ByWatch).await
    }

    pub async fn local_client(
        &self,
        confinement: Confinement<'_>,
        shared_namespaces: Vec<String>,
        refresh: Refresh,
    ) -> anyhow::Result<Client> {
        let api = self.management().await?.with_refresh(refresh);
        Ok(Client::over(local::start(&api, confinement, shared_namespaces)?))
    }
}

impl ScopeArgs {
    /// Empty for all.
    pub async fn namespace(&self) -> anyhow::Result<String> {
        if self.all_namespaces { Ok(String::new()) } else { self.connection.namespace().await }
    }

    pub fn is_local(&self) -> bool {
        self.connection.reads_locally()
    }
}

/// How this command was typed, so that a command that it suggests goes to the same cluster.
pub struct Invocation {
    flags: Vec<(&'static str, String)>,
}

impl Invocation {
    const REPEATED: [&str; 9] = [
        "kubeconfig",
        "context",
        "server",
        "server-ca",
        "token-file",
        "client-cert",
        "client-key",
        "policy",
        "shared-secret-namespace",
    ];

    /// `matches` are a subcommand's.
    pub fn of(matches: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        for flag in Self::REPEATED {
            let id = flag.replace('-', "_");
            if let Ok(Some(values)) = matches.try_get_raw(&id)
                && matches.value_source(&id) == Some(ValueSource::CommandLine)
            {
                flags.extend(values.map(|value| (flag, value.to_string_lossy().into_owned())));
            }
        }
        Self { flags }
    }

    /// The program's name as the user types it.
    pub fn program() -> &'static str {
        let name = std::env::args_os().next().unwrap_or_default();
        if Path::new(&name).ends_with("kubectl-infralb") { "kubectl infralb" } else { "infralb" }
    }

    /// A line for a shell. Each of `words` stays one word, whatever it holds.
    pub fn command(&self, words: &[&str]) -> String {
        let mut line = format!("{} {}", Self::program(), shell_words::join(words));
        for (flag, value) in &self.flags {
            line = format!("{line} --{flag} {}", shell_words::quote(value));
        }
        plain(&line)
    }
}
