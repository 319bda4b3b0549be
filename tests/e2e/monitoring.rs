//! Holds the alerts, their tests and the dashboard against the series that real processes export.

mod series;
mod telemetry;

use serde_json::{Value, json};
use testbed::{
    Link, Proxy, documents, eventually,
    fixtures::{kubevirt_cluster, text},
    path,
};

use self::series::{Selector, Series};
use crate::support::{lab::*, tenancy};

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");
const ALERT_TESTS: &str = include_str!("../../deploy/alerts.test.yaml");
const DASHBOARD: &str = include_str!("../../deploy/dashboard.json");
const MANUAL: &str = include_str!("../../docs/monitoring.md");
/// Where the reasons are declared, for those that no cluster of this test has.
const REASONS: [&str; 3] = [
    include_str!("../../src/model/error.rs"),
    include_str!("../../src/model/finding.rs"),
    include_str!("../../src/report.rs"),
];

/// The objects at any depth that have `key`.
fn having<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    match value {
        Value::Object(fields) if fields.contains_key(key) => vec![value],
        Value::Object(fields) => fields.values().flat_map(|field| having(field, key)).collect(),
        Value::Array(items) => items.iter().flat_map(|item| having(item, key)).collect(),
        _ => Vec::new(),
    }
}

fn is_declared(reason: &str) -> bool {
    let wanted = reason.replace('_', "");
    let mut words = REASONS.iter().flat_map(|source| source.split(|c: char| !c.is_alphabetic()));
    // The API's reasons are in upper case.
    words.any(|word| word == wanted || word.to_uppercase() == wanted)
}

/// What in `query`, and in the `template` that shows its result, is not in `exported`.
fn check_query(query: &str, template: &str, exported: &[Series]) -> Result<(), String> {
    let selectors = Selector::all_in(query);
    if selectors.is_empty() {
        return Err(format!("{query} reads none of infralb's metrics"));
    }
    for selector in &selectors {
        let family: Vec<_> =
            exported.iter().filter(|series| series.name == selector.name).collect();
        let has_label = |label: &str| family.iter().any(|series| series.labels.contains_key(label));
        if !family.iter().any(|series| selector.selects(series)) {
            return Err(format!("nothing that is exported matches {selector:?}"));
        }
        for (label, value) in selector.values() {
            let is_exported = family.iter().any(|series| series.label(label) == value);
            if !has_label(label) || !(is_exported || (label == "reason" && is_declared(value))) {
                return Err(format!("{} is never exported with {label}={value}", selector.name));
            }
        }
        if let Some(label) = series::grouped_by(query).into_iter().find(|label| !has_label(label)) {
            return Err(format!("{} has no label {label}", selector.name));
        }
    }
    let kept = series::grouped_by(query);
    match series::shown_by(template).into_iter().find(|label| !kept.contains(label)) {
        Some(label) => Err(format!("{query} does not keep the label {label}")),
        None => Ok(()),
    }
}

fn check_files(exported: &[Series]) -> Result<(), String> {
    for rule in having(&documents(ALERTS)[0], "alert") {
        check_query(text(rule, "/expr"), &rule["annotations"].to_string(), exported)?;
    }
    for target in having(&serde_json::from_str(DASHBOARD).unwrap(), "expr") {
        check_query(text(target, "/expr"), text(target, "/legendFormat"), exported)?;
    }
    for input in having(&documents(ALERT_TESTS)[0], "series") {
        let tested = Series::parse(text(input, "/series"));
        if !exported.contains(&tested) {
            return Err(format!("{tested:?} is not exported"));
        }
    }
    Ok(())
}

/// A cluster whose Secret is its own, and holds `kubeconfig`.
async fn cluster_with_secret(lab: &Lab, name: &str, kubeconfig: &str) -> String {
    lab.add_secret(name, kubeconfig).await;
    let mut object = kubevirt_cluster(lab.ns, name);
    object["spec"]["infraClusterSecretRef"]["name"] = name.into();
    lab.management.owned(object, "KubeadmControlPlane").await
}

/// One cluster for each way of being stuck, and one that serves.
async fn make_clusters(lab: &Lab, dead: &Proxy) {
    let cluster = async |name: &str| {
        lab.management.owned(kubevirt_cluster(lab.ns, name), "KubeadmControlPlane").await
    };
    lab.ready_cluster("fine", "192.0.2.90").await;
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": "fine", "cluster.x-k8s.io/role": "control-plane"});
    lab.infra.vm_pod(lab.ns, "vm", labels, "10.244.9.2", true).await;

    lab.ensure("taken-lb", |_| ()).await;
    cluster("taken").await;
    lab.management.annotate(&cluster("typo").await, json!({"infralb.io/prot": "443"})).await;
    let edited = lab.ready_cluster("edited", "192.0.2.91").await;
    lab.management.annotate(&edited, json!({"infralb.io/port": "443"})).await;
    lab.ready_cluster("moved", "192.0.2.92").await;
    lab.infra.assign(&lab.service("moved-lb"), json!([{"ip": "192.0.2.93"}])).await;

    cluster("ignored").await;
    cluster("starved").await;
    let starved = lab.service("starved-lb");
    lab.infra.report(&starved, "Warning", "AllocationFailed", "no available IPs").await;
    lab.ready_cluster("nodeless", "192.0.2.94").await;
    let nodeless = lab.service("nodeless-lb");
    lab.infra.report(&nodeless, "Warning", "UnAvailableLoadBalancer", "no nodes").await;
    lab.infra.report(&nodeless, "Normal", "EnsuredLoadBalancer", "").await;

    cluster_with_secret(lab, "cut-off", &INFRA.admin_config_via(dead.port)).await;
    lab.infra.account(lab.ns, "blind").await;
    let rules = [testbed::fixtures::rule("get list watch create patch", "services")];
    lab.infra.grant((lab.ns, "blind"), lab.ns, &rules).await;
    cluster_with_secret(lab, "blind", &INFRA.account_config(lab.ns, "blind").await).await;
    lab.infra.assign(&lab.service("blind-lb"), json!([{"ip": "192.0.2.95"}])).await;

    let held = cluster_with_secret(lab, "held", &INFRA.admin_config()).await;
    lab.infra.appears(&lab.service("held-lb")).await;
    lab.management.delete(&path("secrets", lab.ns, "held")).await;
    lab.cause(&held, "SecretNotFound").await;
    lab.management.delete(&held).await;

    let orphan = lab.try_ensure("orphan", |request| {
        target(request).owner.as_mut().unwrap().kind = "KubevirtCluster".into();
    });
    orphan.await.unwrap();
}

async fn make_tenant_services(lab: &Lab, tenant: &tenancy::Tenant) {
    let fine = lab.service(&tenant.service("fine", json!({})).await);
    lab.infra.assign(&fine, json!([{"ip": "192.0.2.96"}])).await;
    for (name, words) in [("typo", "unknown pool \"glod\""), ("starved", "no available IPs")] {
        let service = lab.service(&tenant.service(name, json!({})).await);
        lab.infra.report(&service, "Warning", "AllocationFailed", words).await;
    }
}

#[tokio::test]
async fn queries_match_the_exported_series() {
    let (lab, tenant, tenant_controller) = tenancy::served("stuck", "").await;
    let controller = lab.start("controller --resync 2s").await;
    let dead = Proxy::start(INFRA.port).await;
    dead.set(Link::Cut);
    make_clusters(&lab, &dead).await;
    make_tenant_services(&lab, &tenant).await;

    let exported = eventually(async || {
        let mut scraped = String::new();
        for daemon in [&lab.server, &controller, &tenant_controller] {
            scraped += &daemon.probe("/metrics").await;
        }
        let exported = Series::all_in(&scraped);
        // A gauge stays at zero once its cluster has moved on, and must not pass for a stuck one.
        let is_past = |series: &Series| {
            series.is_zero
                && ["infralb_clusters", "infralb_tenant_services"].contains(&&*series.name)
        };
        let present: Vec<_> = exported.into_iter().filter(|series| !is_past(series)).collect();
        check_files(&present).map_err(|flaw| format!("{flaw}, in:\n{scraped}"))?;
        Ok(present)
    })
    .await;
    testbed::until("the orphan is counted", async || {
        controller.metric("infralb_orphans").await == 1
    })
    .await;

    for series in &exported {
        let name = series.name.trim_start_matches("infralb_");
        let suffixes = ["_bucket", "_sum", "_count"];
        let family = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
        assert_says(MANUAL, &[&format!("`{family}")]);
    }
    for (query, template) in [
        ("infralb_cluster", ""),
        (r#"infralb_clusters{condition="Serving"}"#, ""),
        (r#"infralb_clusters{reason=~"NameTaken|NameTook"}"#, ""),
        (r#"infralb_clusters{cause!="Available"}"#, ""),
        ("sum by (cause) (infralb_clusters)", ""),
        ("sum(infralb_clusters)", "{{ $labels.reason }}"),
    ] {
        assert!(check_query(query, template, &exported).is_err(), "{query} passes");
    }
}

#[test]
fn each_alert_is_tested_and_documented() {
    let alerts = documents(ALERTS).remove(0);
    let rules = having(&alerts, "alert");
    assert_eq!(rules.len(), ALERTS.matches("- alert:").count());
    for rule in rules {
        let name = text(rule, "/alert");
        assert_says(ALERT_TESTS, &[&format!("alertname=\"{name}\"")]);
        let (severity, delay) = (text(rule, "/labels/severity"), text(rule, "/for"));
        assert_says(MANUAL, &[&format!("| `{name}` | {severity} | {delay} |")]);
        assert_says(text(rule, "/annotations/description"), &["`infralb status"]);
    }
}
