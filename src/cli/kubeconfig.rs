//! The operator's own kubeconfig, which is trusted.

use std::path::Path;

use anyhow::{Context, anyhow};
use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::model::text::quote;

/// `context` replaces its current one.
pub async fn load(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<Config> {
    // A parser's error quotes the file, with its credentials.
    let unquoted = |error: KubeconfigError| match error {
        KubeconfigError::Parse(_) => {
            anyhow!("it is not a kubeconfig in YAML or JSON; `kubectl config view` shows where")
        }
        KubeconfigError::LoadContext(name) => anyhow!("it has no context {}", quote(&name)),
        other => anyhow!("{other}"),
    };
    let read = match path {
        Some(path) => Kubeconfig::read_from(path),
        None => Kubeconfig::from_env().and_then(|named| named.map_or_else(Kubeconfig::read, Ok)),
    };
    let mut config = match (read, path) {
        (Err(error @ (KubeconfigError::FindPath | KubeconfigError::ReadConfig(..))), None)
            if context.is_none() =>
        {
            Config::incluster().map_err(|_| {
                anyhow!("there is no kubeconfig ({error}), and this is no pod. Give --kubeconfig.")
            })?
        }
        (read, _) => {
            let named = || {
                format!(
                    "cannot use the kubeconfig{}",
                    path.map(|path| format!(" {}", path.display())).unwrap_or_default()
                )
            };
            let config = Config::from_custom_kubeconfig(
                read.map_err(unquoted).with_context(named)?,
                &KubeConfigOptions { context: context.map(Into::into), ..Default::default() },
            )
            .await;
            config.map_err(unquoted).with_context(named)?
        }
    };
    config.auth_info.token = crate::k8s::kubeconfig::usable_token(config.auth_info.token.take())
        .map_err(|flaw| anyhow!("the kubeconfig {flaw}"))?;
    Ok(config)
}
