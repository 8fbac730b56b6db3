{{- $name := include "stowage.name" . }}
{{- $role := list . "registry" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  serviceName: {{ $name }}-replicas
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  {{- if include "stowage.hasReplicas" . }}
  # This lets every HAProxy or peer find a replica's new address before the next one stops.
  minReadySeconds: 40
  {{- end }}
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stowage.labels" $role | nindent 8 }}
      annotations:
        checksum/config: {{ include "stowage.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "stowage.pod" (list . .Values (include "stowage.serviceAccount" .)) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      affinity:
        {{- if .Values.affinity }}{{ toYaml .Values.affinity | nindent 8 }}{{ else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "stowage.selector" $role | nindent 20 }}
        {{- end }}
      containers:
        - name: stowage
          {{- include "stowage.image" . | nindent 10 }}
          args: [serve]
          env:
            - {name: STOWAGE_CONFIG, value: /etc/stowage/config.yaml}
            {{- if include "stowage.replicasArePeers" . }}
            {{- include "stowage.zoneVariable" . | nindent 12 }}
            {{- end }}
            {{- if and (include "stowage.tlsRequired" .) (not .Values.tlsSecret) }}
            # For commands that are run through kubectl exec.
            - {name: STOWAGE_SERVER, value: "https://127.0.0.1:5000"}
            - {name: STOWAGE_CA, value: /run/stowage/keys/ca.crt}
            {{- end }}
          {{- with compact (list .Values.proxySecret .Values.s3Secret) }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: registry, containerPort: 5000}
          # These routes take plain HTTP and no login, whatever the config. Ten minutes are for
          # the recovery of a large volume.
          startupProbe:
            httpGet: {path: /healthz, port: registry}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: registry}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: registry}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- if and (include "stowage.replicasArePeers" .) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
          # The port closes at SIGTERM, so the Service must first stop sending clients here.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "stowage.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/registry}
            - {name: config, mountPath: /etc/stowage, readOnly: true}
            - {name: keys, mountPath: /run/stowage/keys, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /run/stowage/tls, readOnly: true}
            {{- end }}
            {{- if .Values.htpasswdSecret }}
            - {name: users, mountPath: /run/stowage/users, readOnly: true}
            {{- end }}
            {{- range $index, $secret := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /run/secrets/{{ $secret }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: keys
          secret: {secretName: {{ include "stowage.keysSecret" . | quote }}}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.htpasswdSecret }}
        - name: users
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $index, $secret := .Values.secrets }}
        - name: secret-{{ $index }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- if kindIs "string" .Values.persistence.storageClass }}
        storageClassName: {{ quote .Values.persistence.storageClass }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
{{- if include "stowage.hasReplicas" . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" $role | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "stowage.selector" $role | nindent 6 }}
{{- end }}
