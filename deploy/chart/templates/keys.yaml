{{- if not .Values.keysSecret }}
{{- $keys := include "stowage.keys" . | fromYaml }}
{{- if and (include "stowage.hasProxy" .) (not .Values.tlsSecret) }}
{{-   $addresses := list "127.0.0.1" "::1" }}
{{-   $hosts := list "localhost" }}
{{-   range include "stowage.names" . | splitList " " }}
{{-     if regexMatch "^[0-9.]+$|:" . }}
{{-       $addresses = append $addresses . }}
{{-     else }}
{{-       $hosts = append $hosts . }}
{{-     end }}
{{-   end }}
{{-   $proxy := genSignedCert "Stowage proxy" $addresses $hosts 1825 (buildCustomCert (get $keys "ca.crt") (get $keys "ca.key")) }}
{{-   $_ := set $keys "proxy.pem" (print $proxy.Cert $proxy.Key | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "stowage.keysSecret" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "registry") | nindent 4 }}
  annotations:
    # Nodes trust this CA, so it outlives an uninstall as the volumes do.
    helm.sh/resource-policy: keep
data: {{- toYaml $keys | nindent 2 }}
{{- end }}
