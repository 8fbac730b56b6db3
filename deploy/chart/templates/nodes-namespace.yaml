{{- /* A namespace that exists is left as it is. `helm template` sees no cluster, not even the
       namespace "default", and so cannot tell: it makes none. */}}
{{- $namespace := include "stowage.nodesNamespace" . }}
{{- if and (include "stowage.hasAgents" .) (ne $namespace .Release.Namespace) }}
{{- if and (not (lookup "v1" "Namespace" "" $namespace)) (lookup "v1" "Namespace" "" "default") }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    # Deleting it would delete whatever else has been put there.
    helm.sh/resource-policy: keep
{{- end }}
{{- end }}
