{{- $name := include "stowage.name" . }}
{{- $labels := include "stowage.labels" (list . "registry") }}
{{- /* Releases in different namespaces may have the same name. */}}
{{- $clusterName := printf "%s.%s" $name .Release.Namespace }}
{{- $account := include "stowage.serviceAccount" . }}
{{- $given := .Values.serviceAccount | default dict }}
{{- if and $account (not $given.name) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- nindent 4 $labels }}
  annotations: {{ $given.annotations | default dict | toJson }}
{{- end }}
{{- if include "stowage.keepsPodImages" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName }}
  labels: {{- nindent 4 $labels }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- nindent 4 $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
