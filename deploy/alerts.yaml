# Prometheus rules. With the Prometheus operator, this is the spec of a PrometheusRule.
groups:
  - name: infralb
    rules:
      - alert: InfralbServerDown
        expr: absent(infralb_streams)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No infralb server is being scraped.
          description: Running load balancers keep working, but none is made, changed or deleted.
      - alert: InfralbNoLeader
        expr: sum by (job) (infralb_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} holds its lease.
          description: Read its log, and check that it may write Leases.
      - alert: InfralbLoadBalancerPending
        expr: max(infralb_load_balancers{state="pending"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: For 15 minutes, there has always been a load balancer without an address.
          description: "`infralb list -A` shows which, and `infralb explain` shows why."
      - alert: InfralbDeletionStuck
        expr: max(infralb_load_balancers{state="deleting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: For 30 minutes, there has always been a Service that finalizers hold.
          description: "`infralb list -A` shows which, and `infralb explain` names the finalizers."
      - alert: InfralbCallsFailing
        expr: >-
          sum by (reason) (rate(infralb_calls_total{
            reason=~"INFRA_UNREACHABLE|INFRA_UNAUTHORIZED|INFRA_FORBIDDEN|OVERLOADED"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep failing with {{ $labels.reason }}.
          description: The Events of the KubevirtClusters name the cluster and the remedy.
