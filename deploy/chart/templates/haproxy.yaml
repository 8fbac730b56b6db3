{{- if include "stowage.hasProxy" . }}
{{- $name := printf "%s-haproxy" (include "stowage.name" .) }}
{{- $role := list . "proxy" }}
{{- $haproxy := .Values.haproxy }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
data:
  haproxy.cfg: |
    {{- include "stowage.haproxy" . | nindent 4 }}
---
apiVersion: apps/v1
kind: {{ $haproxy.kind }}
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  # The old proxy serves until the new one is ready, so the new image can be pulled through it.
  {{- if eq $haproxy.kind "DaemonSet" }}
  updateStrategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  {{- else }}
  replicas: {{ $haproxy.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stowage.labels" $role | nindent 8 }}
      annotations:
        checksum/config: {{ include "stowage.haproxy" . | sha256sum | quote }}
    spec:
      {{- include "stowage.pod" (list . $haproxy) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: haproxy
          image: {{ quote $haproxy.image }}
          imagePullPolicy: IfNotPresent
          command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
          ports:
            - {name: registry, containerPort: 5000}
            - {name: tls, containerPort: 5443}
            - {name: probe, containerPort: 5001}
          readinessProbe:
            httpGet: {path: /healthz, port: probe}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: probe}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $haproxy.resources | nindent 12 }}
          securityContext: {{- include "stowage.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
            - {name: tls, mountPath: /run/stowage/tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        # The CA's key stays off the nodes.
        - name: tls
          secret:
            secretName: {{ .Values.tlsSecret | default (include "stowage.keysSecret" .) | quote }}
            items:
              {{- if .Values.tlsSecret }}
              - {key: tls.crt, path: proxy.pem}
              - {key: tls.key, path: proxy.pem.key}
              {{- else }}
              - {key: proxy.pem, path: proxy.pem}
              {{- end }}
              {{- if include "stowage.tlsRequired" . }}
              - {key: ca.crt, path: ca.crt}
              {{- end }}
{{- end }}
