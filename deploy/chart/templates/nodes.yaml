{{- if include "stowage.hasAgents" . }}
{{- $nodes := .Values.nodeConfig }}
{{- $name := printf "%s-nodes" (include "stowage.name" .) }}
{{- $namespace := include "stowage.nodesNamespace" . }}
{{- $role := list . "node-config" }}
{{- $port := include "stowage.agentPort" . }}
{{- $leases := include "stowage.restartLeases" . | fromJsonArray }}
{{- $url := include "stowage.nodeUrl" . }}
{{- $aliases := list (include "stowage.nodeAlias" .) }}
{{- $hasCaches := include "stowage.hasNodeCaches" . }}
{{- $hasCentral := or (not $hasCaches) (gt (int .Values.replicas) 0) }}
{{- if $hasCaches }}
{{- /* The runtime still pulls images that are named after the Service from there. */}}
{{-   $aliases = ternary (prepend $aliases $url) list (and $hasCentral (hasPrefix "https" $url)) }}
{{-   $url = include "stowage.nodeCacheUrl" . }}
{{- else if not $url }}
{{-   fail "nodeConfig needs the address that nodes will use: set service.clusterIP or nodeAddress" }}
{{- end }}
{{- $ca := $nodes.ca }}
{{- if and (not $ca) .Values.tlsSecret }}
{{-   $ca = lookup "v1" "Secret" .Release.Namespace .Values.tlsSecret | dig "data" "ca.crt" "" | b64dec }}
{{- else if and (not $ca) $hasCentral }}
{{-   $ca = get (include "stowage.keys" . | fromYaml) "ca.crt" | b64dec }}
{{-   if and (not $ca) (hasPrefix "https" $url) }}
{{-     fail "the chart cannot read keysSecret; give nodes its CA with --set-file nodeConfig.ca=ca.crt" }}
{{-   end }}
{{- end }}
{{- if $hasCaches }}
{{-   $own := get (include "stowage.nodeKeys" . | fromYaml) "ca.crt" | b64dec }}
{{-   if and (not $own) (lt (len (regexFindAll "BEGIN CERTIFICATE" $ca -1)) (ternary 2 1 (and $hasCentral (empty .Values.tlsSecret)))) }}
{{-     fail "the chart cannot read nodeCache.keysSecret; give nodes its CA, in one file with the central servers' CA, with --set-file nodeConfig.ca=FILE" }}
{{-   end }}
{{-   $ca = printf "%s\n%s" (trim $ca) $own }}
{{- end }}
{{- /* {path on the node: whether it is read-only}. A restart runs the node's own systemctl. */}}
{{- $paths := dict "/" false }}
{{- if not $leases }}
{{-   $paths = dict "/etc" false }}
{{-   with get (dict "containerd" "/run/containerd" "docker" "/run" "k3s" "/var/lib/rancher" "rke2" "/var/lib/rancher") $nodes.runtime }}
{{-     $_ := set $paths . true }}
{{-   end }}
{{-   range $nodes.hostPaths }}{{ $_ := set $paths . false }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
data:
  ca.crt: {{ quote $ca }}
---
# For Prometheus, and for pods that wait until their own node uses the cache.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  internalTrafficPolicy: Local
  selector: {{- include "stowage.selector" $role | nindent 4 }}
  ports:
    - {name: status, port: {{ $port }}, targetPort: status}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stowage.labels" $role | nindent 8 }}
    spec:
      {{- include "stowage.pod" (list . $nodes $name) | nindent 6 }}
      # The agent must reach the cache the way the runtime does: from the node, without cluster DNS.
      hostNetwork: true
      dnsPolicy: Default
      {{- if $leases }}
      hostPID: true
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node-config
          {{- include "stowage.image" . | nindent 10 }}
          args:
            - node-config
            - {{ $nodes.runtime }}
            - --write=/host
            - --watch
            - --server={{ $url }}
            - --address={{ $url }}
            {{- range compact $aliases }}
            - --alias={{ . }}
            {{- end }}
            {{- if $ca }}
            - --ca=/etc/stowage/ca.crt
            {{- end }}
            {{- if $nodes.parallelUnpack }}
            {{-   if ne $nodes.runtime "containerd" }}
            {{-     fail "nodeConfig.parallelUnpack needs nodeConfig.runtime: containerd" }}
            {{-   end }}
            - --parallel-unpack
            {{- end }}
            - --listen=:{{ $port }}
            - --daemonset={{ $name }}
            {{- if $leases }}
            - --restart
            {{- end }}
            {{- range $leases }}
            - --restart-lease={{ . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- with $nodes.loginSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: status, containerPort: {{ $port }}}
          # Ready means that the running runtime pulls through the cache.
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 5m, memory: 16Mi}
            limits: {memory: 128Mi}
          securityContext:
            {{- if $leases }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            # Root owns the files, so it needs no capability. SELinux requires this type for them.
            {{- include "stowage.restricted" . | nindent 12 }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
            runAsUser: 0
            runAsGroup: 0
          volumeMounts:
            - {name: ca, mountPath: /etc/stowage, readOnly: true}
            {{- range $index, $path := keys $paths | sortAlpha }}
            - name: host-{{ $index }}
              mountPath: {{ print "/host" $path | clean | quote }}
              readOnly: {{ get $paths $path }}
              {{- if or $leases (get $paths $path) }}
              # Other containers' mounts are under this path, and could otherwise not be unmounted.
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
      volumes:
        - name: ca
          configMap: {name: {{ $name }}}
        {{- range $index, $path := keys $paths | sortAlpha }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
