//! An implementation that infralb knows nothing about, which the test plays.

use serde_json::{Value, json};
use testbed::fixtures::text;

use super::scene::{ingress, template};
use crate::support::{history::History, lab::*};

const ZONE: &str = "example.net/zone";

fn has_zone(service: &Value) -> bool {
    !service["metadata"]["annotations"][ZONE].is_null()
}

#[tokio::test]
async fn an_edit_that_moves_the_ip_is_undone() {
    let lab = Lab::new("unknown-provider").await;
    let _controller = lab.start("controller").await;
    let object = lab.ready_cluster("prod", "192.0.2.40").await;
    let service = lab.service("prod-lb");
    let history = History::start(&lab.infra, &lab.service("")).await;

    lab.management.patch(&object, template(&json!({"annotations": {ZONE: "b"}}))).await;
    lab.infra.until(&service, has_zone).await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.41"}])).await;
    lab.infra.until(&service, |service| !has_zone(service)).await;
    lab.infra.assign(&service, json!([{"ip": "192.0.2.40"}])).await;

    history.falls_quiet(12).await;
    assert_says(text(available(&lab.cause(&object, "WouldDisrupt").await), "/message"), &[ZONE]);

    // An edit without it goes through.
    let other = json!({"annotations": {ZONE: null, "example.net/team": "a"}});
    lab.management.patch(&object, template(&other)).await;
    let applied = |service: &Value| service["metadata"]["annotations"]["example.net/team"] == "a";
    assert_eq!(ingress(&lab.infra.until(&service, applied).await), ["192.0.2.40"]);
    lab.cause(&object, "Available").await;
    let mut zoned: Vec<_> = history.of("prod-lb").await.iter().map(has_zone).collect();
    zoned.dedup();
    assert_eq!(zoned, [false, true, false], "the edit was tried again");
}
