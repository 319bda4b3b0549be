# A policy as the first release read it.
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
