//! Whether a create for one tenant may have gone unanswered. A token is not stored on a tenant's
//! Service, where the tenant could change it. A token that is issued afterwards serves as well.

use parking_lot::Mutex;

use super::mapping::Tenant;
use crate::api::{client::Client, status::CallError};

#[derive(Default)]
pub struct Unsettled(Mutex<Creates>);

#[derive(Default)]
struct Creates {
    /// How often one has gone unanswered.
    unanswered: u64,
    /// How many of those `token` is newer than.
    covered: u64,
    token: Option<String>,
}

impl Unsettled {
    pub fn raise(&self) {
        self.0.lock().unanswered += 1;
    }

    /// The `settle_token` for a deletion, if one is needed.
    pub async fn token(
        &self,
        client: &Client,
        tenant: &Tenant,
    ) -> Result<Option<String>, CallError> {
        let unanswered = self.0.lock().unanswered;
        if unanswered > self.0.lock().covered {
            let token = client.get(tenant.probe()).await?.create_token;
            let mut creates = self.0.lock();
            creates.covered = unanswered;
            // A server of the first release gives none.
            creates.token = (!token.is_empty()).then_some(token);
        }
        Ok(self.0.lock().token.clone())
    }

    pub fn settled(&self, token: &str) {
        self.0.lock().token.take_if(|held| held == token);
    }
}
