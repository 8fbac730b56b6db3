apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stowage.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "registry") | nindent 4 }}
data:
  config.yaml: |
    {{- include "stowage.config" . | nindent 4 }}
