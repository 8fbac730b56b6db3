{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "stowage.name" . }}
{{- $endpoint := dict "port" "registry" "path" "/metrics" }}
{{- if include "stowage.tlsRequired" . }}
{{-   $ca := dict "name" (.Values.tlsSecret | default (include "stowage.keysSecret" .)) "key" "ca.crt" }}
{{-   $_ := set $endpoint "scheme" "https" }}
{{-   $_ = set $endpoint "tlsConfig" (dict "ca" (dict "secret" $ca) "serverName" (include "stowage.names" . | splitList " " | first)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "stowage.labels" (list . "registry") | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "stowage.selector" (list . "registry") | nindent 6 }}
  endpoints:
    - {{ mergeOverwrite $endpoint (.Values.serviceMonitor.endpoint | default dict) | toJson }}
{{- if include "stowage.hasAgents" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-nodes
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "stowage.labels" (list . "node-config") | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector:
    matchNames: [{{ include "stowage.nodesNamespace" . | quote }}]
  selector:
    matchLabels: {{- include "stowage.selector" (list . "node-config") | nindent 6 }}
  endpoints:
    - port: status
      path: /metrics
      interval: {{ $endpoint.interval | default "30s" }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
