# For `promtool test rules`. Each case lists every alert that fires. Apart from `job` and `instance`,
# each series is one that tests/e2e/monitoring.rs has the real processes export.
rule_files: [alerts.yaml]
tests:
  - name: A healthy fleet raises nothing
    interval: 1m
    input_series:
      - &server
        series: infralb_streams{job="server"}
        values: 1x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="True",reason="Available"}
        values: 9x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="EndpointServing",status="True",reason="Serving"}
        values: 9x120
      - series: infralb_tenant_services{reason="Available"}
        values: 9x120
      - series: infralb_leader{job="controller",instance="a"}
        values: 1x120
      - series: infralb_leader{job="controller",instance="b"}
        values: 0x120
      - series: infralb_blocked{job="controller"}
        values: 0x120
      - series: infralb_orphans
        values: 0x120
    promql_expr_test:
      - expr: &firing sum without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []
  - name: A cluster that comes up in time raises nothing
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="NoProviderResponse"}
        values: 1x10 0x110
      - series: infralb_clusters{kind="KubevirtCluster",condition="EndpointServing",status="False",reason="NoBackends"}
        values: 0x10 1x20 0x90
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: []
  - name: The controller is gone
    interval: 1m
    input_series:
      - *server
      - series: infralb_leader{job="controller"}
        values: 1x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="InfralbControllerDown",severity="critical",job="controller"}', value: 1}
  - name: Nobody leads
    interval: 1m
    input_series:
      - *server
      - series: infralb_leader{job="controller"}
        values: 0x120
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="InfralbNoLeader",severity="critical",job="controller"}', value: 1}
  - name: The controller is blocked
    interval: 1m
    input_series:
      - *server
      - series: infralb_blocked{job="controller"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="InfralbControllerBlocked",severity="critical",job="controller"}', value: 1}
  - name: An infra cluster is down
    interval: 1m
    input_series:
      - *server
      - series: infralb_calls_total{method="EnsureLoadBalancer",code="UNAVAILABLE",reason="INFRA_UNREACHABLE"}
        values: 0+5x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="Unknown",reason="InfraUnreachable"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="InfralbCallsFailing",severity="warning",reason="INFRA_UNREACHABLE"}', value: 1}
          - {labels: '{alertname="InfralbClusterUnknown",severity="warning",reason="InfraUnreachable"}', value: 1}
  - name: The policy file is broken
    interval: 1m
    input_series:
      - *server
      - series: infralb_policy_broken
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="InfralbPolicyBroken",severity="warning"}', value: 1}
  - name: An orphan is left
    interval: 1m
    input_series:
      - *server
      - series: infralb_orphans
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="InfralbOrphans",severity="warning"}', value: 1}
  - name: Another caller's load balancer stays pending
    interval: 1m
    input_series:
      - *server
      - series: infralb_load_balancers_by_owner{owner_kind="other",state="pending"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="InfralbOtherLoadBalancerStuck",severity="warning",state="pending"}', value: 1}
  - name: An address has moved
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="AddressChanged"}
        values: 1x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="EndpointServing",status="False",reason="AddressChanged"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="InfralbAddressLost",severity="critical"}', value: 1}
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="InfralbAddressLost",severity="critical"}', value: 1}
  - name: The pool is empty
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="AddressPoolExhausted"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="InfralbLoadBalancerPending",severity="warning",reason="AddressPoolExhausted"}', value: 1}
  - name: Each refusal has an alert of its own
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="NameTaken"}
        values: 1x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="WouldDisrupt"}
        values: 1x120
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="False",reason="InvalidOption"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="InfralbClusterRefused",severity="warning",reason="NameTaken"}', value: 1}
          - {labels: '{alertname="InfralbClusterRefused",severity="warning",reason="WouldDisrupt"}', value: 1}
          - {labels: '{alertname="InfralbClusterRefused",severity="warning",reason="InvalidOption"}', value: 1}
  - name: No VM comes
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="EndpointServing",status="False",reason="NoBackends"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="InfralbEndpointNotServing",severity="warning",reason="NoBackends"}', value: 1}
  - name: A deletion waits for its Secret
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="Deleting",status="False",reason="SecretNotFound"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="InfralbDeletionStuck",severity="warning",reason="SecretNotFound"}', value: 1}
  - name: A load balancer has an address and no nodes
    interval: 1m
    input_series:
      - *server
      - series: infralb_clusters{kind="KubevirtCluster",condition="LoadBalancerAvailable",status="True",reason="NoNodes"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="InfralbClusterDegraded",severity="info",reason="NoNodes"}', value: 1}
  - name: A tenant's typo raises no alert about control planes
    interval: 1m
    input_series:
      - *server
      - series: infralb_tenant_services{reason="ProviderError"}
        values: 1x120
      - series: infralb_load_balancers{state="pending"}
        values: 1x120
      - series: infralb_load_balancers_by_owner{owner_kind="TenantServices",state="pending"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="InfralbTenantServiceMisconfigured",severity="info",reason="ProviderError"}', value: 1}
  - name: The pool is empty for a tenant
    interval: 1m
    input_series:
      - *server
      - series: infralb_tenant_services{reason="AddressPoolExhausted"}
        values: 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="InfralbTenantServiceStuck",severity="warning",reason="AddressPoolExhausted"}', value: 1}
  - name: The server is gone
    interval: 1m
    input_series:
      - series: infralb_streams{job="server"}
        values: 1x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="InfralbServerDown",severity="critical"}', value: 1}
