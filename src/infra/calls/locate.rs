//! Resolves a ref and a placement to a Service.

use crate::{
    infra::{
        Session,
        access::cluster::{Found, Read},
        objects::service::Service,
        ownership::placement::Placement,
    },
    model::{Endpoint, Result, Target},
};

pub struct Located {
    /// Empty if the caller's placement was copied from another owner.
    pub placement: Placement,
    /// The ref, with the placement's name and namespace.
    pub target: Target,
    pub found: Found,
}

/// `fits` is as for [`Session::find_service`].
pub async fn locate(
    session: &Session,
    asked: &Target,
    placement: Placement,
    in_use: Option<&Endpoint>,
    read: Read,
    fits: impl Fn(&Service) -> bool,
) -> Result<Located> {
    let target = placement.target(asked);
    let found = session.find_service(&target, read, &fits).await?;
    if !placement.is_copied(asked, found.service.as_deref(), in_use) {
        return Ok(Located { placement, target, found });
    }
    let placement = placement.discard(&asked.owner, in_use)?;
    let found = Box::pin(session.find_service(asked, read, &fits)).await?;
    Ok(Located { placement, target: asked.clone(), found })
}

impl Located {
    /// The Service, if it has the ref's owner.
    pub fn owned(&self) -> Option<&Service> {
        self.found.service.as_deref().filter(|service| service.is_owned_by(&self.target.owner))
    }
}
