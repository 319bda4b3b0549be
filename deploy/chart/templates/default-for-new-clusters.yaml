{{- /* After `helm upgrade --reuse-values` the key can be missing. */ -}}
{{- if (.Values.defaultForNewClusters).enabled }}
{{- $version := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if not $version }}
{{- fail "defaultForNewClusters needs MutatingAdmissionPolicy, which this API server does not serve. Use Kubernetes 1.36 or later, or start the API server of 1.34 or 1.35 with --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true. For `helm template`, give --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy." }}
{{- end }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata: {name: infralb-default-for-new-clusters}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    {{- with .Values.namespaces }}
    # Nothing would serve a cluster that is marked in another namespace.
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]
    {{- end }}
    resourceRules:
      # No UPDATE, so that a running cluster stays with its manager, also after a hand-back.
      - operations: [CREATE]
        apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: ["*"]
        resources: [kubevirtclusters]
  matchConditions:
    - name: has-no-manager
      expression: "!object.metadata.?annotations['cluster.x-k8s.io/managed-by'].hasValue()"
    - name: is-not-meant-for-capk
      expression: >-
        ['infralb.io/hand-back', 'infralb.io/dry-run'].all(key,
        object.metadata.?annotations[key].orValue('false') == 'false')
    # A move and a restore create objects too. Each of the rest is a sign that this one has run before.
    - name: has-no-endpoint
      expression: object.?spec.?controlPlaneEndpoint.?host.orValue('') == ''
    - name: has-no-finalizer-of-capk
      expression: "!('kubevirtcluster.infrastructure.cluster.x-k8s.io' in object.metadata.?finalizers.orValue([]))"
    - name: has-no-cluster-yet
      expression: object.metadata.?ownerReferences.orValue([]).all(owner, owner.kind != 'Cluster')
    - name: is-not-from-velero
      expression: "!object.metadata.?labels['velero.io/restore-name'].hasValue()"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          has(object.metadata.annotations)
          ? [JSONPatch{op: 'add', path: '/metadata/annotations/cluster.x-k8s.io~1managed-by', value: 'infralb'}]
          : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {'cluster.x-k8s.io/managed-by': 'infralb'}}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {name: infralb-default-for-new-clusters}
spec:
  policyName: infralb-default-for-new-clusters
  matchResources:
    namespaceSelector: {{ .Values.defaultForNewClusters.namespaceSelector | default dict | toJson }}
{{- end }}
