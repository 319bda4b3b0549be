# Add this to one-namespace/, with the same -n, so that CAPK can make its VMs with that account.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: infralb-infra-capk}
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get, list, watch, create, update, patch, delete]
  # It deletes an instance to finish an eviction.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get, list, watch, delete]
  # To say why a VM does not start.
  - apiGroups: [cdi.kubevirt.io]
    resources: [datavolumes]
    verbs: [get, list, watch]
  # For each VM's user data.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: infralb-infra-capk}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: infralb-infra-capk}
subjects: [{kind: ServiceAccount, name: infralb-infra}]
