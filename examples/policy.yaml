# For `infralb serve --policy`; docs/policy.md explains each key. All are optional. * is a
# wildcard, and {owner} is the namespace of the load balancer's owner.
#
# This file is safe on a running fleet: it moves no address, refuses nothing that a running
# Service has, and sets nothing on control planes. `infralb check --policy FILE` shows its effect.

# Put on each namespace that infralb creates.
namespaceLabels:
  example.net/owner: "{owner}"

# The first rule whose owners match applies. TenantServices owns a cluster's own Services.
rules:
  - owners: {kind: TenantServices, namespace: "gold-*"}
    labels: {example.net/tier: gold}
    annotations:
      # New Services get their address from this pool, which has to exist.
      set: {metallb.io/address-pool: gold}
      # These would let a Service share another's address.
      deny: ["*/allow-shared-ip", "*sharing-key"]
    # The pool's range. These tenants may ask for an address in it, and nobody else may.
    addresses: [192.0.2.0/28]
    maxLoadBalancers: 50

  # Every other tenant stays with the default pool.
  - owners: {kind: TenantServices}
    annotations:
      deny: ["*/address-pool", "*/allow-shared-ip", "*sharing-key"]
    maxLoadBalancers: 20
