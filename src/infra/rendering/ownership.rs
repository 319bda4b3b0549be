//! Taking a Service over, and giving it up.

use serde_json::Value;

use super::render::difference;
use crate::{
    infra::objects::service::{MANAGED_BY, OWNER, RETIRING_SLICES, Service, VM_BACKENDS},
    model::{
        Ensure, Error, KEY_PREFIX, Labels, Place, Reason, Result, ServiceType, selector_text, text,
    },
};

/// The patch that gives up ownership and leaves the rest.
pub fn release(current: &Service) -> Value {
    let mut next = current.clone();
    next.meta.labels.remove(MANAGED_BY);
    next.meta.annotations.retain(|key, _| !key.starts_with(KEY_PREFIX));
    difference(current, &next).map(|patch| patch.body).unwrap_or_default()
}

/// The patch that replaces VM backends with `selector`.
pub fn select(current: &Service, selector: &Labels) -> Value {
    let mut next = current.clone();
    next.spec.selector.clone_from(selector);
    next.meta.annotations.remove(VM_BACKENDS);
    next.meta.annotations.insert(RETIRING_SLICES.into(), "true".into());
    difference(current, &next).map(|patch| patch.body).unwrap_or_default()
}

/// Checks that the request may adopt `current`, which its owner does not own yet.
pub fn may_adopt(request: &Ensure, place: &Place, current: &Service) -> Result<()> {
    if let Some(owner) = current.meta.annotation(OWNER) {
        return Err(name_taken(place, &format!("belongs to {}", text::relay(owner)), ""));
    }
    let Some(wanted) = &request.adopt else {
        return Err(name_taken(place, "was not made by infralb", ", or adopt it"));
    };
    if !current.is_adoptable(wanted) {
        let mut expected = Vec::new();
        for (what, map) in [("selector", &wanted.selector), ("labels", &wanted.labels)] {
            if !map.is_empty() {
                expected.push(format!("the {what} {}", selector_text(map)));
            }
        }
        let holder =
            format!("does not have {}, as the one to take over would", expected.join(" and "));
        return Err(name_taken(place, &holder, ", or correct the Service if it is the right one"));
    }
    let held = current.spec.service_type;
    let asked = request.spec.service_type;
    if held == ServiceType::ExternalName || asked.is_some_and(|asked| asked != held) {
        return Err(Reason::WouldDisrupt.error(format!(
            "{place} has type {held}, and adopting it would change that to {}. Ask for type {held}; it can be changed after the take-over.",
            asked.unwrap_or(ServiceType::LoadBalancer)
        )));
    }
    Ok(())
}

fn name_taken(place: &Place, holder: &str, other_remedy: &str) -> Error {
    Reason::NameTaken.error(format!(
        "{place} already exists and {holder}, so it was left alone. Use another name or another infra namespace{other_remedy}."
    ))
}
