//! Reloads the policy file when it changes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    infra::{ClusterRegistry, policy::Policy},
    telemetry::metrics::METRICS,
};

const PERIOD: Duration = Duration::from_millis(500);

/// Never returns. It polls, because the kubelet updates a mounted file by swapping its directory.
pub async fn reload_policy(path: PathBuf, registry: Arc<ClusterRegistry>) {
    let mut earlier = None;
    let mut last_loaded = None;
    loop {
        sleep(PERIOD).await;
        let contents = Some(tokio::fs::read(&path).await.map_err(|error| error.to_string()));
        // A partly written file can still parse, so wait until two reads in a row agree.
        let is_settled = contents == earlier;
        earlier = contents;
        if !is_settled || earlier == last_loaded {
            continue;
        }
        last_loaded.clone_from(&earlier);
        let Some(contents) = last_loaded.clone() else { continue };
        let file = path.display();
        match contents.and_then(|contents| Policy::parse(&contents)) {
            Ok(policy) => {
                let rules = policy.rule_count();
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
