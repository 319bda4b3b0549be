# Prometheus rules. With the Prometheus operator, this is the spec of a PrometheusRule.
# docs/monitoring.md explains them, and alerts.test.yaml tests them.
groups:
  - name: infralb
    rules:
      - alert: InfralbServerDown
        expr: absent(infralb_streams)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No infralb server is being scraped.
          description: Running load balancers keep working, but none is made, changed or deleted. `infralb status -A` works without the server.
      - alert: InfralbControllerDown
        expr: max by (job) (max_over_time(infralb_leader[1d])) unless max by (job) (infralb_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} is being scraped.
          description: Its clusters are not served, and raise no alerts. Check its pods. `infralb status -A` works without it.
      - alert: InfralbNoLeader
        expr: sum by (job) (infralb_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} holds its lease.
          description: Read its log, and check that it may write Leases. `infralb status -A` shows which clusters wait.
      - alert: InfralbControllerBlocked
        expr: max by (job) (infralb_blocked) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot read or write its objects."
          description: Its /readyz names the cause. Until that is mended, conditions and `infralb status -A` can be out of date.
      - alert: InfralbCallsFailing
        expr: |-
          sum by (reason) (rate(infralb_calls_total{
            reason=~"INFRA_UNREACHABLE|INFRA_UNAUTHORIZED|INFRA_FORBIDDEN|OVERLOADED"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep failing with {{ $labels.reason }}.
          description: "`infralb status -A` names the clusters and the remedy."
      - alert: InfralbPolicyBroken
        expr: max(infralb_policy_broken) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server cannot load its changed policy, and keeps the earlier one.
          description: Its log names the mistake. A server that restarts now will not come up. `infralb status -A` shows the clusters that the earlier policy refuses.
      - alert: InfralbOrphans
        expr: max(infralb_orphans) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Some load balancers have lost their owner.
          description: Each still holds an address. `infralb status -A` lists them, with the command that removes each.
      - alert: InfralbOtherLoadBalancerStuck
        expr: |-
          max by (state) (infralb_load_balancers_by_owner{
            owner_kind="other",state=~"pending|deleting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A load balancer of another caller of the API stays {{ $labels.state }}.
          description: It belongs to no cluster of `infralb status`. `infralb list -A` shows which, and `infralb explain` why.
  - name: infralb-control-planes
    rules:
      - alert: InfralbAddressLost
        expr: |-
          sum(infralb_clusters{condition="LoadBalancerAvailable",
            reason=~"AddressChanged|AddressUnavailable"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A control plane has lost its published address.
          description: Its nodes and users cannot reach it. `infralb status -A` names the cluster and the remedy.
      - alert: InfralbLoadBalancerPending
        expr: |-
          sum by (reason) (infralb_clusters{condition="LoadBalancerAvailable",status="False",
            reason=~"NoProviderResponse|ProviderWorking|AddressPoolExhausted|NoNodes|ProviderError"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A control plane gets no address ({{ $labels.reason }}).
          description: "`infralb status -A` names the cluster and the remedy."
      - alert: InfralbClusterRefused
        expr: |-
          sum by (reason) (infralb_clusters{condition="LoadBalancerAvailable",status="False",
            reason!~"NoProviderResponse|ProviderWorking|AddressPoolExhausted|NoNodes|ProviderError",
            reason!~"AddressChanged|AddressUnavailable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A cluster cannot be served as it is configured ({{ $labels.reason }}).
          description: Waiting will not help. `infralb status -A` names the cluster and the remedy.
      - alert: InfralbClusterUnknown
        expr: |-
          sum by (reason) (infralb_clusters{condition="LoadBalancerAvailable",status="Unknown"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An outage hides the state of a cluster ({{ $labels.reason }}).
          description: Its load balancer may still work. `infralb status -A` names what does not answer.
      - alert: InfralbEndpointNotServing
        expr: |-
          sum by (reason) (infralb_clusters{condition="EndpointServing",status="False",
            reason=~"NoBackends|BackendsNotReady|BackendsInOtherNamespace|EndpointUnreachable"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A control plane has its address, and does not serve on it ({{ $labels.reason }}).
          description: "`infralb status -A` names the cluster and what to check."
      - alert: InfralbDeletionStuck
        expr: sum by (reason) (infralb_clusters{condition="Deleting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The deletion of a cluster waits ({{ $labels.reason }}).
          description: "`infralb status -A` names the cluster and what holds it."
      - alert: InfralbClusterDegraded
        expr: |-
          sum by (reason) (
            infralb_clusters{condition="LoadBalancerAvailable",status="True",
              reason!~"Available|NodeAddressUnstable|PolicyDeferred"}
            or infralb_clusters{condition="EndpointServing",status="Unknown",reason="CannotInspect"}
          ) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A control plane has its address, with a warning ({{ $labels.reason }}).
          description: "`infralb status -A` names the cluster and the remedy."
  - name: infralb-tenants
    rules:
      - alert: InfralbTenantServiceStuck
        expr: |-
          sum by (reason) (infralb_tenant_services{reason!~"Available|NodeAddressUnstable",
            reason!~"Unsupported|HeldBack|TooManyServices|InvalidField|InfraRejected|ImmutableField|WouldDisrupt|PolicyDenied|NameTaken|ProviderError|NoBackends|BackendsNotReady|NoWorkers"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The platform does not serve a tenant's Service ({{ $labels.reason }}).
          description: "`infralb status -A` names the tenant, the Service and the remedy."
      - alert: InfralbTenantServiceMisconfigured
        expr: |-
          sum by (reason) (infralb_tenant_services{
            reason=~"Unsupported|HeldBack|TooManyServices|InvalidField|InfraRejected|ImmutableField|WouldDisrupt|PolicyDenied|NameTaken|ProviderError|NoBackends|BackendsNotReady|NoWorkers"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A tenant's Service needs an edit or a backend ({{ $labels.reason }}).
          description: The tenant sees the cause in the Service's Events. `infralb status -A` names the tenant and the Service.
