{{- define "stowage.checkConfig" -}}
{{- $config := .Values.config -}}
{{- range $path, $instead := dict
      "listen" "service.port" "data_dir" "persistence" "limits.drain_timeout" "drainSeconds"
      "tls.cert" "tlsSecret" "tls.key" "tlsSecret" "tls.ca_cert" "keysSecret" "tls.ca_key" "keysSecret"
      "auth.token_key_file" "keysSecret" "auth.htpasswd" "htpasswdSecret" -}}
{{-   $parts := splitList "." $path -}}
{{-   $section := ternary $config (get $config (first $parts) | default dict) (eq (len $parts) 1) -}}
{{-   if hasKey $section (last $parts) -}}
{{-     fail (printf "config.%s is set by the chart; use the value %s" $path $instead) -}}
{{-   end -}}
{{- end -}}
{{- range $host, $upstream := include "stowage.upstreams" . | fromYaml -}}
{{-   if or $upstream.password (contains "@" (toString $upstream.proxy)) -}}
{{-     fail (printf "the upstream %s has a password, which would land in a ConfigMap; use password_file or docker_config with a Secret listed in `secrets`, and proxySecret for a proxy's login" $host) -}}
{{-   end -}}
{{-   if and (include "stowage.isFleet" $) (include "stowage.isOn" $upstream.zstd) -}}
{{-     fail (printf "the upstream %s has zstd on, which needs replicas: 1. A recompressed layer is only on the replica that made it, and HAProxy would ask another" $host) -}}
{{-   end -}}
{{- end -}}
{{- end -}}

{{- define "stowage.config" -}}
{{- include "stowage.checkConfig" . -}}
{{- $tls := dict "ca_cert" "/run/stowage/keys/ca.crt" "ca_key" "/run/stowage/keys/ca.key" -}}
{{- if .Values.tlsSecret -}}
{{-   $tls = dict "cert" "/run/stowage/tls/tls.crt" "key" "/run/stowage/tls/tls.key" -}}
{{- end -}}
{{- $_ := set $tls "names" (include "stowage.names" . | splitList " ") -}}
{{- $auth := dict "token_key_file" "/run/stowage/keys/token.key" -}}
{{- if .Values.htpasswdSecret }}{{ $_ = set $auth "htpasswd" "/run/stowage/users/htpasswd" }}{{ end -}}
{{- $config := mergeOverwrite (dict "max_size" (include "stowage.maxSize" .)) (deepCopy .Values.config) (dict
      "listen" ":5000" "data_dir" "/var/lib/registry" "tls" $tls "auth" $auth
      "limits" (dict "drain_timeout" (printf "%ds" (int .Values.drainSeconds)))) -}}
{{- $_ = set $config "upstreams" (include "stowage.upstreams" . | fromYaml) -}}
{{- toYaml $config -}}
{{- end -}}
