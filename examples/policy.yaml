# For `infralb serve --policy`. Every key is optional. * is a wildcard, and {owner} is the
# namespace of the load balancer's owner.

# Further infra namespaces that borrowed credentials may reach.
borrowedNamespaces: ["{owner}-*"]
# Put on each namespace that infralb creates.
namespaceLabels:
  pod-security.kubernetes.io/enforce: baseline
annotations:
  # A call that has one of these is refused.
  deny: [metallb.io/allow-shared-ip]
  # Put on every Service, over the caller's value.
  set:
    metallb.io/address-pool: tenants
