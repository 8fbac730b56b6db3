{{- if .Values.nodeConfig.enabled }}
{{- $nodes := .Values.nodeConfig }}
{{- $name := printf "%s-nodes" (include "stowage.name" .) }}
{{- $namespace := $nodes.namespace | default .Release.Namespace }}
{{- $role := list . "node-config" }}
{{- $folder := get (dict "containerd" "containerd" "crio" "containers" "docker" "docker" "k3s" "rancher" "rke2" "rancher") $nodes.runtime }}
{{- $url := include "stowage.nodeUrl" . }}
{{- if not $url }}
{{-   fail "nodeConfig needs the address that nodes will use: set service.clusterIP or nodeAddress" }}
{{- end }}
{{- $ca := $nodes.ca }}
{{- if and (not $ca) .Values.tlsSecret }}
{{-   $ca = lookup "v1" "Secret" .Release.Namespace .Values.tlsSecret | dig "data" "ca.crt" "" | b64dec }}
{{- else if not $ca }}
{{-   $ca = get (include "stowage.keys" . | fromYaml) "ca.crt" | b64dec }}
{{-   if and (not $ca) (hasPrefix "https" $url) }}
{{-     fail "the chart cannot read keysSecret; give nodes its CA with --set-file nodeConfig.ca=ca.crt" }}
{{-   end }}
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
      annotations:
        # What a node's files depend on, besides the arguments.
        checksum/config: {{ print $ca (include "stowage.upstreams" .) .Values.config.default_upstream | sha256sum | quote }}
    spec:
      {{- include "stowage.pod" (list . $nodes) | nindent 6 }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      # It fails, and is tried again, until the server answers. The node is untouched till then.
      initContainers:
        - name: node-config
          {{- include "stowage.image" . | nindent 10 }}
          args:
            - node-config
            - {{ $nodes.runtime }}
            - --write=/host
            - --server={{ $url }}
            - --address={{ $url }}
            {{- if $ca }}
            - --ca=/etc/stowage/ca.crt
            {{- end }}
          {{- with $nodes.loginSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          resources:
            requests: {cpu: 1m, memory: 16Mi}
            limits: {memory: 128Mi}
          # Root owns the files, and so needs no capability. SELinux keeps other types from them.
          securityContext:
            {{- include "stowage.confined" . | nindent 12 }}
            runAsUser: 0
            runAsGroup: 0
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: host, mountPath: /host/etc/{{ $folder }}}
            - {name: ca, mountPath: /etc/stowage, readOnly: true}
      # A DaemonSet's pod may not end.
      containers:
        - name: pause
          image: {{ quote $nodes.pauseImage }}
          imagePullPolicy: IfNotPresent
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 32Mi}
          securityContext:
            {{- include "stowage.confined" . | nindent 12 }}
            runAsNonRoot: true
            runAsUser: 65535
      volumes:
        - name: host
          hostPath: {path: /etc/{{ $folder }}, type: DirectoryOrCreate}
        - name: ca
          configMap: {name: {{ $name }}}
{{- end }}
