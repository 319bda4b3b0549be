//! What the API and the controllers promise also on a bad day.

mod backends;
mod blocked;
mod deletion;
mod hand_back;
mod overload;
pub mod relay;
mod replicas;
mod replies;
mod tokens;
mod versions;
mod writes;

use serde_json::Value;
use testbed::{Daemon, Scratch};

use crate::lab::*;

/// A verbose controller whose ServiceAccount, `controller`, has only `rules`.
async fn controller_with(lab: &Lab, files: &Scratch, rules: &[Value]) -> Daemon {
    lab.management.account(lab.ns, "controller").await;
    lab.management.grant((lab.ns, "controller"), "", rules).await;
    let config = files.write("kubeconfig", MANAGEMENT.account_config(lab.ns, "controller").await);
    lab.start_verbose(&format!("controller --kubeconfig {config}")).await
}
