{{- $name := include "stowage.keysSecret" . }}
{{- $keys := get (lookup "v1" "Secret" .Release.Namespace $name) "data" | default dict }}
{{- if not .Values.keysSecret }}
{{- /* Nodes trust this CA, so an upgrade keeps it, and so does an uninstall. */}}
{{- if not (hasKey $keys "ca.key") }}
{{-   $ca := genCA (printf "Stowage CA %s" (randAlphaNum 8)) 7300 }}
{{-   $keys = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "token.key" (randAlphaNum 64 | b64enc) }}
{{- end }}
{{- if and (include "stowage.isFleet" .) (not .Values.tlsSecret) }}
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
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (list . "registry") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data: {{- toYaml $keys | nindent 2 }}
{{- end }}
