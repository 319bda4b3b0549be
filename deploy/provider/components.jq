# Makes addon-components.yaml from three lists of the chart's objects: with its defaults, with the
# tenant controller, and with the default for new clusters.

def adapt:
  if .kind == "Deployment" then
    .metadata.name as $name
    | .spec.template.spec |= (
      # clusterctl waits only for a Deployment with a container of this name.
      .containers[0].name = "manager"
      # In place of the chart's extraArgs and policy. An upgrade keeps these ConfigMaps.
      | .containers[0].envFrom = [{configMapRef: {name: $name, optional: true}}]
      | if $name == "infralb-server" then
          .volumes[0].projected.sources += [{configMap: {name: "infralb-policy", optional: true}}]
        else . end
    )
  elif .kind == "ClusterRoleBinding" then
    # clusterctl deletes it only if its name starts with the provider's namespace.
    .metadata.name |= sub("^infralb-"; "infralb-system-")
  elif .kind | startswith("MutatingAdmissionPolicy") then
    .apiVersion = "admissionregistration.k8s.io/${INFRALB_ADMISSION_POLICY_VERSION:=v1}"
    | if .spec.matchResources then
        .spec.matchResources.namespaceSelector.matchExpressions =
          [{key: "${INFRALB_NEW_CLUSTERS_LABEL:=kubernetes.io/metadata.name}", operator: "Exists"}]
      else . end
  else . end;

# clusterctl's variables have no conditions, but they can replace text. Each object here is the end of
# a comment, until `true` is replaced with a line break and the object's first words. The file must
# also be YAML before that, for `clusterctl init list-images`, so the closing brace is inside a string.
def only_if($variable):
  "# \($variable) is ${\($variable):=false}.",
  # This removes `true` and `false`. What is left of another value is no object, and the error quotes it.
  "${\($variable)##[: #tf][ra][ul]*e} # \($variable) must be true or false",
  (.[] | adapt | {metadata: ({name: .metadata.name} + .metadata)} + . | tojson
    | "# ${\($variable)/true/\n" + sub("\"name\":\""; "\"name\":\"}"));

. as [$always, $tenants, $marking]
| (
  # Without labels, since it may be a namespace that others use.
  {apiVersion: "v1", kind: "Namespace", metadata: {name: "infralb-system"}},
  # Early, so that an API server without the feature stops the install before anything runs.
  ($marking - $always | only_if("INFRALB_DEFAULT_FOR_NEW_CLUSTERS")),
  ($always[] | adapt),
  ($tenants - $always | only_if("INFRALB_TENANT_CONTROLLER"))
)
| "---", .
