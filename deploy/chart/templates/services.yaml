{{- $name := include "stowage.name" . }}
{{- $service := .Values.service }}
{{- $fleet := include "stowage.isFleet" . }}
{{- $onePort := eq (int $service.port) (int $service.tlsPort) }}
{{- $role := list . (ternary "proxy" "registry" (eq $fleet "true")) }}
# What nodes and everyone else use. Its address and ports stay when replicas are added.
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
  {{- if and $fleet (eq .Values.haproxy.kind "DaemonSet") }}
  # Each node reaches its own HAProxy, without the hostPort that the restricted profile forbids.
  internalTrafficPolicy: Local
  {{- if ne $service.type "ClusterIP" }}
  externalTrafficPolicy: Local
  {{- end }}
  {{- end }}
  selector: {{- include "stowage.selector" $role | nindent 4 }}
  ports:
    {{- if not (and $fleet $onePort) }}
    - name: registry
      port: {{ $service.port }}
      targetPort: registry
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
    {{- if or $fleet (not $onePort) }}
    - name: tls
      port: {{ $service.tlsPort }}
      targetPort: {{ ternary "tls" "registry" (eq $fleet "true") }}
      {{- with $service.tlsNodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
---
# A name for each replica. HAProxy judges their health itself.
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
