{{- if include "stowage.hasAgents" . }}
{{- $name := printf "%s-nodes" (include "stowage.name" .) }}
{{- $namespace := include "stowage.nodesNamespace" . }}
{{- $labels := include "stowage.labels" (list . "node-config") }}
{{- $leases := include "stowage.restartLeases" . | fromJsonArray }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- nindent 4 $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- nindent 4 $labels }}
rules:
  # An agent that is told to stop restores the node's files only if its DaemonSet is gone.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
  {{- with $leases }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: {{ toJson . }}, verbs: [get, update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- nindent 4 $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- range $leases }}
---
# An agent restarts its node's runtime only while it holds one of these.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ . }}
  namespace: {{ quote $namespace }}
  labels: {{- nindent 4 $labels }}
{{- end }}
{{- end }}
