{{- define "stowage.checkConfig" -}}
{{- $config := .Values.config -}}
{{- range $path, $instead := dict
      "listen" "service.port" "data_dir" "persistence" "limits.drain_timeout" "drainSeconds"
      "tls.cert" "tlsSecret" "tls.key" "tlsSecret" "tls.ca_cert" "keysSecret" "tls.ca_key" "keysSecret"
      "auth.token_key_file" "keysSecret" "auth.htpasswd" "htpasswdSecret"
      "s3.access_key" "s3Secret" "s3.secret_key" "s3Secret" "s3.session_token" "s3Secret" -}}
{{-   $parts := splitList "." $path -}}
{{-   $section := ternary $config (get $config (first $parts) | default dict) (eq (len $parts) 1) -}}
{{-   if hasKey $section (last $parts) -}}
{{-     fail (printf "config.%s is set by the chart; use the value %s" $path $instead) -}}
{{-   end -}}
{{- end -}}
{{- $tls := $config.tls | default dict -}}
{{- if and $tls.client_cas (include "stowage.hasProxy" .) -}}
{{-   fail "config.tls.client_cas needs replicas: 1 or haproxy.enabled=false. HAProxy ends TLS, so the replicas would see no client's certificate" -}}
{{- end -}}
{{- if and (has (toString $tls.client_auth | lower) (list "required" "with_password")) (or .Values.nodeConfig.enabled (include "stowage.nodeCache" . | fromYaml).enabled) -}}
{{-   fail "the node agent and the node caches have no client certificate; set config.tls.client_auth to optional, or turn nodeConfig and nodeCache off" -}}
{{- end -}}
{{- range get ($config.auth | default dict) "oidc" | default list -}}
{{-   if contains "@" (toString .proxy) -}}
{{-     fail (printf "the proxy of the issuer %s has a password, which would land in a ConfigMap; use proxySecret" .name) -}}
{{-   end -}}
{{- end -}}
{{- range $host, $upstream := include "stowage.upstreams" . | fromYaml -}}
{{-   if or $upstream.password (contains "@" (toString $upstream.proxy)) -}}
{{-     fail (printf "the upstream %s has a password, which would land in a ConfigMap; use password_file or docker_config with a Secret listed in `secrets`, and proxySecret for a proxy's login" $host) -}}
{{-   end -}}
{{-   if and (include "stowage.hasProxy" $) (or (include "stowage.isOn" $upstream.zstd) (include "stowage.isOn" $upstream.split_layers)) -}}
{{-     fail (printf "the upstream %s has zstd or split_layers on, which needs replicas: 1 or haproxy.enabled=false. A recompressed layer is only on the replica that made it, and HAProxy would ask another" $host) -}}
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
{{- $defaults := dict "max_size" (include "stowage.maxSize" .) -}}
{{- with include "stowage.nodeUrl" . }}{{ $_ = set $defaults "node_url" . }}{{ end -}}
{{- $config := mergeOverwrite $defaults (deepCopy .Values.config) (dict
      "listen" ":5000" "data_dir" "/var/lib/registry" "tls" $tls "auth" $auth
      "limits" (dict "drain_timeout" (printf "%ds" (int .Values.drainSeconds)))) -}}
{{- $_ = set $config "upstreams" (include "stowage.baseUpstreams" . | fromYaml) -}}
{{- if include "stowage.replicasArePeers" . -}}
{{-   $_ = set $config "peers" (include "stowage.replicaPeers" . | fromYaml) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* The bytes of a size as Kubernetes (200Gi) or Stowage (200GiB) writes it. */}}
{{- define "stowage.bytes" -}}
{{- $size := toString . | upper | trimSuffix "B" -}}
{{- $units := dict "" 1 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "KI" 1024 "MI" 1048576 "GI" 1073741824 "TI" 1099511627776 "PI" 1125899906842624 -}}
{{- mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[A-Z]*$" $size)) | int64 -}}
{{- end -}}

{{- define "stowage.maxSize" -}}
{{- divf (mulf (include "stowage.bytes" .Values.persistence.size) .Values.persistence.fillPercent) 100 1048576 | floor | int64 }}MiB
{{- end -}}

{{- define "stowage.capExceedsClaim" -}}
{{- if gt (include "stowage.bytes" .Values.config.max_size | int64) (include "stowage.bytes" .Values.persistence.size | int64) }}true{{ end -}}
{{- end -}}

{{- define "stowage.defaultUpstreams" -}}
docker.io ghcr.io quay.io registry.k8s.io nvcr.io gcr.io public.ecr.aws mcr.microsoft.com
{{- end -}}

{{/* Takes upstreams as a map, a list or text with commas, and gives a YAML map. */}}
{{- define "stowage.upstreamMap" -}}
{{- $given := . | default list -}}
{{- if kindIs "string" $given }}{{ $given = without (splitList "," (nospace $given)) "none" "" }}{{ end -}}
{{- $upstreams := dict -}}
{{- range $key, $value := $given -}}
{{-   if kindIs "map" $given -}}
{{-     $_ := set $upstreams $key ($value | default dict) -}}
{{-   else -}}
{{-     $_ := set $upstreams $value dict -}}
{{-   end -}}
{{- end -}}
{{- toYaml $upstreams -}}
{{- end -}}

{{/* config.upstreams, or else the defaults. */}}
{{- define "stowage.baseUpstreams" -}}
{{- $given := include "stowage.defaultUpstreams" . | splitList " " -}}
{{- if not (kindIs "invalid" .Values.config.upstreams) }}{{ $given = .Values.config.upstreams }}{{ end -}}
{{- include "stowage.upstreamMap" $given -}}
{{- end -}}

{{/* All upstreams: the base ones merged with config.extra_upstreams. */}}
{{- define "stowage.upstreams" -}}
{{- $extra := include "stowage.upstreamMap" .Values.config.extra_upstreams | fromYaml -}}
{{- mergeOverwrite (include "stowage.baseUpstreams" . | fromYaml) $extra | toYaml -}}
{{- end -}}

{{/* The names in config.preload, as a JSON list. */}}
{{- define "stowage.preloadImages" -}}
{{- $given := .Values.config.preload | default list -}}
{{- if kindIs "string" $given }}{{ $given = splitList "," (nospace $given) }}{{ end -}}
{{- $images := list -}}
{{- range $given -}}
{{-   if kindIs "map" . }}{{ $images = append $images .image }}{{ else }}{{ $images = append $images . }}{{ end -}}
{{- end -}}
{{- $images | compact | uniq | toJson -}}
{{- end -}}
