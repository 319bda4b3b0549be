//! Puts a changed policy file in force.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Policy;
use crate::{infra::ClusterRegistry, telemetry::metrics::METRICS};

const PERIOD: Duration = Duration::from_millis(500);

/// Follows the file for ever. It polls, because Kubernetes replaces a mounted file's whole folder.
pub async fn reload_policy(path: PathBuf, registry: Arc<ClusterRegistry>) {
    let mut earlier = None;
    let mut judged = None;
    loop {
        sleep(PERIOD).await;
        let contents = Some(tokio::fs::read(&path).await.map_err(|error| error.to_string()));
        // A file that is being written is empty or cut short for a moment, and can be valid so.
        let is_settled = contents == earlier;
        earlier = contents;
        if !is_settled || earlier == judged {
            continue;
        }
        judged.clone_from(&earlier);
        let Some(contents) = judged.clone() else { continue };
        let file = path.display();
        match contents.and_then(|contents| Policy::parse(&contents)) {
            Ok(policy) => {
                let rules = policy.rules.len();
                registry.set_policy(policy);
                METRICS.policy_broken.set(0);
                tracing::info!(%file, rules, "the policy is in force");
            }
            Err(error) => {
                METRICS.policy_broken.set(1);
                tracing::error!(%file, error, "cannot load the policy, so the earlier one stays in force");
            }
        }
    }
}
