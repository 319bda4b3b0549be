//! The operator's own kubeconfig, which is trusted.

use std::path::Path;

use anyhow::{Context, anyhow};
use kube::config::{Config, Kubeconfig, KubeconfigError};

use crate::{k8s::proxy, model::text::quote};

/// `context` overrides `current-context`.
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
        None => read_default(),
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
            let config = proxy::config(read.map_err(unquoted).with_context(named)?, context).await;
            config.map_err(unquoted).with_context(named)?
        }
    };
    config.auth_info.token = crate::k8s::kubeconfig::usable_token(config.auth_info.token.take())
        .map_err(|flaw| anyhow!("the kubeconfig {flaw}"))?;
    Ok(config)
}

/// The files of `KUBECONFIG`, or the one in the home folder. As with kubectl, some may be missing.
fn read_default() -> Result<Kubeconfig, KubeconfigError> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let named = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
    let (present, missing): (Vec<_>, Vec<_>) = named.partition(|path| path.exists());
    match (&present[..], missing.first()) {
        ([], None) => Kubeconfig::read(),
        ([], Some(path)) => Kubeconfig::read_from(path),
        _ => present.iter().try_fold(Kubeconfig::default(), |merged, path| {
            merged.merge(Kubeconfig::read_from(path)?)
        }),
    }
}
