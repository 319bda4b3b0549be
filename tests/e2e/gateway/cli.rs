//! What the CLI shows of a gateway.

use testbed::fixtures::{kubevirt_cluster, rule};

use super::*;

#[tokio::test]
async fn explain_shows_the_route() {
    let lab = lab("gw-cli", "").await;
    let (_, made, errors) =
        run(lab.cli("ensure prod --port 6443 --secret infra --gateway gw-cli/main")).await;
    assert_says(&(made + &errors), &["Gateway", "Pending", "NO_PROVIDER_RESPONSE"]);
    let explain = async || run(lab.cli("explain prod --secret infra")).await.1;
    assert_says(&explain().await, &["✗ route        Gateway gw-cli/main", "· address"]);

    accept(&lab, 1).await;
    lab.watch("prod").await.until(is_ready).await;
    assert_says(
        &explain().await,
        &["✓ route        Gateway gw-cli/main", "✓ address      prod.gw-cli.k8s.example.net:6443"],
    );
}

#[tokio::test]
async fn check_names_gateway_permissions() {
    let lab = lab("gw-fleet", "").await;
    let mut object = kubevirt_cluster(lab.ns, "prod");
    object["metadata"]["annotations"]["infralb.io/gateway"] = "gw-fleet/main".into();
    let object = lab.management.owned(object, "KubeadmControlPlane").await;
    let (code, forecast, _) = run(lab.cli("check")).await;
    assert!(code == 0 && forecast.contains("1 to create"), "{forecast}");

    let _controller = lab.start("controller").await;
    answer(&lab.infra, &routes(&lab, 1).await[0], "NotAllowedByListeners").await;
    lab.cause(&object, "RouteNotAccepted").await;
    let (code, status, _) = run(lab.cli("status")).await;
    assert_eq!(code, 4, "{status}");
    assert_says(&status, &["ROUTE_NOT_ACCEPTED", "allowedRoutes"]);

    lab.infra.account(lab.ns, "limited").await;
    lab.infra.grant((lab.ns, "limited"), lab.ns, &[rule("*", "services")]).await;
    lab.use_kubeconfig(&EDGE.account_config(lab.ns, "limited").await).await;
    lab.management.annotate(&object, json!({"infralb.io/gateway": "edge/main"})).await;
    let (code, report, _) = run(lab.cli("check --local")).await;
    assert_eq!(code, 4, "{report}");
    assert_says(&report, &["tlsroutes.gateway.networking.k8s.io", "namespace edge"]);
    let manifests = documents(&run(lab.cli("check --local --rbac=all")).await.1);
    let role = manifests.iter().find(|role| role["metadata"]["namespace"] == "edge").unwrap();
    assert_says(&role["rules"].to_string(), &[r#"["gateways"]"#, r#"["leases"]"#]);
}
