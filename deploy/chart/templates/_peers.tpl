{{/* The two kinds of peers: the replicas when HAProxy is off, and the caches on the nodes. They are
     separate fleets with separate keys, so that a node has no rights on the replicas. */}}

{{/* These four give "true" or nothing. `helm upgrade --reuse-values` may lack their values. */}}
{{- define "stowage.replicasArePeers" -}}
{{- if eq (toString .Values.haproxy.enabled) "false" }}true{{ end -}}
{{- end -}}

{{- define "stowage.hasProxy" -}}
{{- if not (include "stowage.replicasArePeers" .) }}{{ include "stowage.hasReplicas" . }}{{ end -}}
{{- end -}}

{{- define "stowage.hasNodeCaches" -}}
{{- if get (.Values.nodeCache | default dict) "enabled" }}true{{ end -}}
{{- end -}}

{{- define "stowage.hasAgents" -}}
{{- if or .Values.nodeConfig.enabled (include "stowage.hasNodeCaches" .) }}true{{ end -}}
{{- end -}}

{{/* The `peers` section. Takes (list ROOT SERVICE NAMESPACE). The server derives a key of its own
     from the token key, so keys that were made for an earlier release need nothing added. */}}
{{- define "stowage.peers" -}}
{{- $peers := deepCopy ((first .).Values.config.peers | default dict) -}}
{{- range list "members" "key_file" "address" -}}
{{-   if hasKey $peers . -}}
{{-     fail (printf "config.peers.%s is set by the chart with nodeCache.enabled or haproxy.enabled=false; leave it out" .) -}}
{{-   end -}}
{{- end -}}
{{- $_ := set $peers "members" (list (printf "%s.%s.svc.%s" (index . 1) (last .) (first .).Values.haproxy.clusterDomain)) -}}
{{- toYaml (set $peers "key_file" "/run/stowage/keys/token.key") -}}
{{- end -}}

{{- define "stowage.replicaPeers" -}}
{{- $usesTls := or (include "stowage.tlsRequired" .) (include "stowage.isOn" (get (.Values.config.peers | default dict) "tls")) -}}
{{- if and .Values.tlsSecret $usesTls -}}
{{-   fail "without HAProxy the replicas call each other at their pods' addresses, which the certificate in tlsSecret cannot cover; leave out tlsSecret, or config.tls.required and config.peers.tls" -}}
{{- end -}}
{{- if .Values.haproxy.pushedPrefixes -}}
{{-   fail "haproxy.pushedPrefixes limits nothing without HAProxy; leave it out, and limit pushes with config.auth.rules" -}}
{{- end -}}
{{- include "stowage.peers" (list . (printf "%s-replicas" (include "stowage.name" .)) .Release.Namespace) -}}
{{- end -}}

{{/* Kubernetes copies this label from the node to the pod from 1.35. Before that the variable is
     empty, which counts as unset. */}}
{{- define "stowage.zoneVariable" -}}
{{- if not (get (.Values.config.peers | default dict) "zone") -}}
- name: STOWAGE_PEERS_ZONE
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
{{- end -}}
{{- end -}}

{{/* The value nodeCache with its defaults, as YAML. */}}
{{- define "stowage.nodeCache" -}}
{{- $defaults := dict "size" "20Gi" "path" "/var/lib/stowage-node" "port" 5090
      "priorityClassName" "system-node-critical"
      "resources" (dict "requests" (dict "cpu" "50m" "memory" "64Mi")) -}}
{{- range $key, $value := .Values.nodeCache }}{{ $_ := set $defaults $key $value }}{{ end -}}
{{- toYaml $defaults -}}
{{- end -}}

{{- define "stowage.nodeCacheName" -}}
{{- include "stowage.name" . }}-node-cache
{{- end -}}

{{- define "stowage.nodeCacheUrl" -}}
{{- ternary "http" "https" (empty (or .Values.nodeConfig.tls (include "stowage.tlsRequired" .))) -}}
://127.0.0.1:{{ (include "stowage.nodeCache" . | fromYaml).port | int }}
{{- end -}}

{{/* The replicas' address in the names of pushed images that pass through the node caches. */}}
{{- define "stowage.pushedHost" -}}
{{- printf "%s.%s.svc:%d" (include "stowage.name" .) .Release.Namespace (int .Values.service.port) -}}
{{- end -}}

{{/* The data of the node caches' Secret, as YAML. It is found or made like stowage.keys. */}}
{{- define "stowage.nodeKeys" -}}
{{- if not (hasKey .Values "_nodeKeys") -}}
{{-   $given := .Values.nodeCache.keysSecret -}}
{{-   $keys := get (lookup "v1" "Secret" (include "stowage.nodesNamespace" .) ($given | default (include "stowage.nodeCacheName" .))) "data" | default dict -}}
{{-   if not (or $given $keys) -}}
{{-     $ca := genCA (printf "Stowage node CA %s" (randAlphaNum 8)) 7300 -}}
{{-     $keys = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "token.key" (randAlphaNum 64 | b64enc) -}}
{{-   end -}}
{{-   $_ := set .Values "_nodeKeys" $keys -}}
{{- end -}}
{{- get .Values "_nodeKeys" | toYaml -}}
{{- end -}}

{{- define "stowage.checkNodeCaches" -}}
{{- $anonymous := get (.Values.config.auth | default dict) "anonymous" | toString | lower -}}
{{- $logins := include "stowage.loginValue" . -}}
{{- if and .Values.keysSecret (not .Values.nodeCache.keysSecret) -}}
{{-   fail "with keysSecret, the node caches need keys that you made too; run deploy/make-keys for a second folder, and name its Secret in nodeCache.keysSecret" -}}
{{- end -}}
{{- if eq (int (include "stowage.nodeCache" . | fromYaml).port) (int (include "stowage.agentPort" .)) -}}
{{-   fail "nodeCache.port and nodeConfig.port are both on the node's address; make them differ" -}}
{{- end -}}
{{- if not (int .Values.replicas) -}}
{{-   range $value, $isSet := dict $logins $logins "tlsSecret" .Values.tlsSecret
        "config.auth.anonymous: push" (eq $anonymous "push") "config.s3" .Values.config.s3
        "config.kubernetes.keep_pod_images" (include "stowage.keepsPodImages" .) -}}
{{-     if $isSet -}}
{{-       fail (printf "%s is for the central servers, and replicas is 0; node caches take no pushes or users, and list no pods. Set replicas to 1 or more, or leave it out" $value) -}}
{{-     end -}}
{{-   end -}}
{{- else if and $logins (not (has $anonymous (list "pull" "push"))) -}}
{{-   fail (printf "node caches pull from the central servers without a login; with %s, set config.auth.anonymous to pull" $logins) -}}
{{- else if and .Values.tlsSecret (not (include "stowage.nodeUrl" .)) -}}
{{-   fail "node caches need an address that the certificate in tlsSecret covers: set service.clusterIP or nodeAddress" -}}
{{- end -}}
{{- end -}}

{{/* The node caches' upstreams when the replicas are behind them. Logins, proxies and certificates
     stay with the replicas. A Stowage gets no zstd variants from another, so the nodes convert. */}}
{{- define "stowage.centralUpstreams" -}}
{{- $url := include "stowage.nodeUrl" . | default (printf "https://%s.%s.svc.%s:%d" (include "stowage.name" .) .Release.Namespace .Values.haproxy.clusterDomain (int .Values.service.tlsPort)) -}}
{{- $central := dict "url" $url -}}
{{- if hasPrefix "https" $url }}{{ $_ := set $central "ca_file" "/run/stowage/trust/ca.crt" }}{{ end -}}
{{- $upstreams := dict (include "stowage.pushedHost" .) $central -}}
{{- range $host, $upstream := include "stowage.upstreams" . | fromYaml -}}
{{-   $_ := set $upstreams $host (merge (pick $upstream "passthrough" "repositories" "zstd" "split_layers") $central) -}}
{{- end -}}
{{- toYaml $upstreams -}}
{{- end -}}

{{/* The runtime and every pod in the node's network are clients on loopback. With a password file,
     even an empty one, such clients may only pull. */}}
{{- define "stowage.nodeCacheConfig" -}}
{{- include "stowage.checkNodeCaches" . -}}
{{- $cache := include "stowage.nodeCache" . | fromYaml -}}
{{- $config := pick (deepCopy .Values.config) "log" "limits" "default_upstream" -}}
{{- if int .Values.replicas -}}
{{-   $_ := set $config "upstreams" (include "stowage.centralUpstreams" . | fromYaml) -}}
{{- else -}}
{{-   $config = merge $config (pick .Values.config "preload" "preload_interval") -}}
{{-   $_ := set $config "upstreams" (include "stowage.upstreams" . | fromYaml) -}}
{{- end -}}
{{- mergeOverwrite $config (dict
      "listen" (printf ":%d" (int $cache.port)) "data_dir" "/var/lib/registry" "max_size" $cache.size
      "tls" (dict "ca_cert" "/run/stowage/keys/ca.crt" "ca_key" "/run/stowage/keys/ca.key"
                  "required" (not (empty (include "stowage.tlsRequired" .))))
      "auth" (dict "token_key_file" "/run/stowage/keys/token.key" "htpasswd" "/etc/stowage/no-users"
                   "anonymous" "pull")
      "peers" (include "stowage.peers" (list . (include "stowage.nodeCacheName" .) (include "stowage.nodesNamespace" .)) | fromYaml)
      "limits" (dict "drain_timeout" (printf "%ds" (int .Values.drainSeconds)))) | toYaml -}}
{{- end -}}
