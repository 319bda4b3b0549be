//! `status` names whichever link is broken, for a control plane, a gateway and a tenant's Service.

use testbed::{eventually, fixtures::secret_data};

use super::*;
use crate::support::{
    capk,
    tenancy::{self, Tenant},
};

#[derive(Clone, Copy, Debug)]
enum Link {
    Credentials,
    Address,
    Backend,
    Gateway,
    Route,
    TenantCredentials,
    TenantOption,
    TenantRequest,
    TenantAddress,
    TenantBackend,
}

/// Each link, with the row and the reason that name it.
const LINKS: [(Link, &str); 10] = [
    (Link::Credentials, "direct - KUBECONFIG_INVALID"),
    (Link::Address, "direct - ADDRESS_CHANGED"),
    (Link::Backend, "direct - BACKENDS_NOT_READY"),
    (Link::Gateway, "routed - GATEWAY_NOT_READY"),
    (Link::Route, "routed - ROUTE_NOT_ACCEPTED"),
    (Link::TenantCredentials, "direct * KUBECONFIG_INVALID"),
    (Link::TenantOption, "direct * INVALID_OPTION"),
    (Link::TenantRequest, "direct default/web UNSUPPORTED"),
    (Link::TenantAddress, "direct default/web NO_PROVIDER_RESPONSE"),
    (Link::TenantBackend, "direct default/web BACKENDS_NOT_READY"),
];

/// Breaks or mends `link`. `web` is the path of the tenant's infra Service.
async fn set(lab: &Lab, tenant: &Tenant, web: &str, route: &Value, link: Link, works: bool) {
    let pick = |good: &str, bad: &str| if works { good } else { bad }.to_owned();
    let set_ready = async |pod: &str| {
        let conditions = json!([{"type": "Ready", "status": pick("True", "False")}]);
        lab.infra
            .patch(
                &format!("{}/status", path("pods", lab.ns, pod)),
                json!({"status": {"conditions": conditions}}),
            )
            .await;
    };
    match link {
        Link::Credentials => lab.use_kubeconfig(&pick(&EDGE.admin_config(), "[")).await,
        Link::Address => {
            lab.infra
                .assign(
                    &lab.service("direct-lb"),
                    json!([{"ip": pick("192.0.2.10", "192.0.2.99")}]),
                )
                .await;
        }
        Link::Backend => set_ready("direct").await,
        Link::Gateway => {
            program(&lab.infra, lab.ns, "main", &pick("Programmed", "AddressNotAssigned")).await;
        }
        Link::Route => {
            answer(&lab.infra, route, &pick("Accepted", "NotAllowedByListeners")).await;
        }
        Link::TenantCredentials => {
            let data = secret_data(&[("value", &pick(&tenant.plane.admin_config(), "["))]);
            lab.management
                .patch(&path("secrets", lab.ns, "direct-kubeconfig"), json!({"data": data}))
                .await;
        }
        Link::TenantOption => {
            let object = path("kubevirtclusters", lab.ns, "direct");
            lab.management
                .annotate(&object, json!({tenancy::SERVICES: pick("true", "ture")}))
                .await;
        }
        Link::TenantRequest => {
            let mut ports = vec![json!({"name": "web", "port": 80})];
            ports.extend((!works).then(|| json!({"name": "more", "port": 81})));
            let spec = json!({"allocateLoadBalancerNodePorts": works, "ports": ports});
            tenant.kube.patch(&tenancy::at("web"), json!({"spec": spec})).await;
        }
        Link::TenantAddress => {
            lab.infra
                .assign(web, if works { json!([{"ip": "192.0.2.20"}]) } else { json!([]) })
                .await;
        }
        Link::TenantBackend => set_ready("worker").await,
    }
}

/// Waits for the exit code, and for a row that `fits`.
async fn shows(lab: &Lab, code: i32, fits: impl Fn(&[String]) -> bool) {
    eventually(async || {
        let (found, output, error) = run(lab.cli("status --local -o json")).await;
        let report: Value = serde_json::from_str(&output).expect(&error);
        let row = |row: &Value| {
            let cell = |key| row[key].as_str().unwrap_or("-");
            format!("{} {} {}", cell("cluster"), cell("tenantService"), cell("reason"))
        };
        let rows: Vec<_> = report["rows"].as_array().unwrap().iter().map(row).collect();
        (found == code && fits(&rows)).then_some(()).ok_or(output)
    })
    .await;
}

#[tokio::test]
async fn status_names_each_broken_link() {
    let (lab, tenant) = (lab("links", "").await, Tenant::start().await);
    for (pod, cluster, role) in [
        ("direct", "direct", "control-plane"),
        ("routed", "routed", "control-plane"),
        ("worker", "direct", "worker"),
    ] {
        let mut labels = capk::service(lab.ns, cluster)["spec"]["selector"].take();
        labels["cluster.x-k8s.io/role"] = role.into();
        labels["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] = lab.ns.into();
        lab.infra.vm_pod(lab.ns, pod, labels, "10.244.0.9", true).await;
    }
    let _controllers = (lab.start("controller").await, lab.start("tenant-controller").await);
    let direct = lab.ready_cluster("direct", "192.0.2.10").await;
    let initialized = condition("ControlPlaneInitialized", "True", "Seen", &json!(1));
    lab.management
        .patch(
            &format!("{}/status", path("clusters", lab.ns, "direct")),
            json!({"status": {"conditions": [initialized]}}),
        )
        .await;
    cluster(&lab, "routed", json!({GATEWAY: "links/main"})).await;
    let route = accept(&lab, 1).await.remove(0);
    tenant.node("worker", "kubevirt://worker").await;
    tenant.join(&lab, "direct").await;
    lab.management.annotate(&direct, json!({tenancy::SERVICES: "true"})).await;
    let web = lab.service(&tenant.service("web", json!({})).await);
    let set = async |link, works| set(&lab, &tenant, &web, &route, link, works).await;
    set(Link::TenantAddress, true).await;

    let is_well = |rows: &[String]| rows == ["direct - -", "routed - -", "direct default/web -"];
    shows(&lab, 0, is_well).await;
    let seed = std::env::var("INFRALB_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut links = LINKS;
    fastrand::Rng::with_seed(seed).shuffle(&mut links);
    for (link, expected) in links {
        println!("{link:?}");
        set(link, false).await;
        shows(&lab, 4, |rows| rows.iter().any(|row| row == expected)).await;
        set(link, true).await;
        shows(&lab, 0, is_well).await;
    }
}
