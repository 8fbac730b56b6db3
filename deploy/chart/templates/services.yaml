{{- $name := include "stowage.name" . }}
{{- $service := .Values.service }}
{{- $proxied := include "stowage.hasProxy" . }}
{{- $onePort := eq (int $service.port) (int $service.tlsPort) }}
{{- $role := list . (ternary "proxy" "registry" (eq $proxied "true")) }}
# The Service for all clients. Its address and ports do not change when replicas are added.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "entrance") | nindent 4 }}
  annotations: {{ $service.annotations | default dict | toJson }}
spec:
  type: {{ $service.type }}
  {{- with $service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- if and $proxied (eq .Values.haproxy.kind "DaemonSet") }}
  # Each node reaches its own HAProxy, without the hostPort that the restricted profile forbids.
  internalTrafficPolicy: Local
  {{- if ne $service.type "ClusterIP" }}
  externalTrafficPolicy: Local
  {{- end }}
  {{- end }}
  selector: {{- include "stowage.selector" $role | nindent 4 }}
  ports:
    {{- if not (and $proxied $onePort) }}
    - name: registry
      port: {{ $service.port }}
      targetPort: registry
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
    {{- if or $proxied (not $onePort) }}
    - name: tls
      port: {{ $service.tlsPort }}
      targetPort: {{ ternary "tls" "registry" (eq $proxied "true") }}
      {{- with $service.tlsNodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
---
# A headless Service gives each replica a DNS name. HAProxy and peers run their own health checks.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "registry") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "stowage.selector" (list . "registry") | nindent 4 }}
  ports:
    - {name: registry, port: 5000, targetPort: registry}
