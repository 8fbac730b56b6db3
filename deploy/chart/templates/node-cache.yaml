{{- if include "stowage.hasNodeCaches" . }}
{{- $cache := include "stowage.nodeCache" . | fromYaml }}
{{- $name := include "stowage.nodeCacheName" . }}
{{- $namespace := include "stowage.nodesNamespace" . }}
{{- $role := list . "node-cache" }}
{{- $config := include "stowage.nodeCacheConfig" . }}
{{- $hasCentral := gt (int .Values.replicas) 0 }}
{{- $secrets := ternary list .Values.secrets $hasCentral }}
{{- if not $cache.keysSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
data: {{- include "stowage.nodeKeys" . | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
data:
  no-users: ""
  config.yaml: |
    {{- $config | nindent 4 }}
---
# Its name resolves to the nodes whose cache is ready, which are the members.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "stowage.selector" $role | nindent 4 }}
  ports:
    - {name: registry, port: {{ int $cache.port }}, targetPort: registry}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  # Two pods cannot share the port and the folder, so the old one stops first.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stowage.labels" $role | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- $own := dict "imagePullSecrets" .Values.imagePullSecrets "priorityClassName" $cache.priorityClassName }}
      {{- include "stowage.pod" (list (dict "Values" $own) .Values.nodeConfig) | nindent 6 }}
      # The runtime reaches it on loopback, which needs neither cluster DNS nor a Service address.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      dnsConfig:
        # Every node looks up the members all the time. This skips the search domains.
        options: [{name: ndots, value: "1"}]
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stowage
          {{- include "stowage.image" . | nindent 10 }}
          args: [serve]
          env:
            - {name: STOWAGE_CONFIG, value: /etc/stowage/config.yaml}
            {{- include "stowage.zoneVariable" . | nindent 12 }}
          {{- if and .Values.proxySecret (not $hasCentral) }}
          envFrom:
            - secretRef: {name: {{ quote .Values.proxySecret }}}
          {{- end }}
          ports:
            - {name: registry, containerPort: {{ int $cache.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: registry}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: registry}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: registry}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $cache.resources | nindent 12 }}
          securityContext:
            # kubelet makes the folder for root. SELinux requires this type for a folder of the node.
            {{- include "stowage.restricted" . | nindent 12 }}
            seLinuxOptions: {type: spc_t}
            runAsUser: 0
            runAsGroup: 0
          volumeMounts:
            - {name: data, mountPath: /var/lib/registry}
            - {name: config, mountPath: /etc/stowage, readOnly: true}
            - {name: keys, mountPath: /run/stowage/keys, readOnly: true}
            - {name: trust, mountPath: /run/stowage/trust, readOnly: true}
            {{- range $index, $secret := $secrets }}
            - {name: secret-{{ $index }}, mountPath: /run/secrets/{{ $secret }}, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          hostPath: {path: {{ quote $cache.path }}, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ $name }}}
        - name: keys
          secret: {secretName: {{ $cache.keysSecret | default $name | quote }}}
        - name: trust
          configMap: {name: {{ include "stowage.name" . }}-nodes}
        {{- range $index, $secret := $secrets }}
        - name: secret-{{ $index }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "stowage.labels" $role | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
  endpoints:
    - port: registry
      path: /metrics
      interval: {{ get (.Values.serviceMonitor.endpoint | default dict) "interval" | default "30s" }}
      {{- if include "stowage.tlsRequired" . }}
      scheme: https
      tlsConfig:
        ca: {configMap: {name: {{ include "stowage.name" . }}-nodes, key: ca.crt}}
        serverName: localhost
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
