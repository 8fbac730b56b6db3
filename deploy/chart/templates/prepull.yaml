{{- $prepull := .Values.prepull | default dict }}
{{- if $prepull.enabled }}
{{- $images := include "stowage.preloadImages" . | fromJsonArray }}
{{- if not $images }}
{{-   fail "prepull pulls the images of config.preload, which is empty; list them there" }}
{{- end }}
{{- $role := list . "prepull" }}
{{- $resources := "{requests: {cpu: 1m, memory: 4Mi}, limits: {memory: 32Mi}}" }}
# A container for each image, which only sleeps. kubelet pulls the image to start it, and does not
# garbage-collect an image that is in use.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "stowage.name" . }}-prepull
  namespace: {{ .Release.Namespace | quote }}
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
      {{- include "stowage.pod" (list . $prepull) | nindent 6 }}
      terminationGracePeriodSeconds: 1
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      # An image may hold no program at all, so each container is given a static one to run.
      initContainers:
        - name: prepare
          image: {{ $prepull.helperImage | default "docker.io/library/busybox:1.37-musl" | quote }}
          imagePullPolicy: IfNotPresent
          command:
            - /bin/busybox
            - sh
            - -ec
            - |
              /bin/busybox cp /bin/busybox /stowage-prepull/sleep
              {{- if include "stowage.hasAgents" . }}
              # On a new node the pulls would otherwise start before the mirror is set, and go upstream.
              /bin/busybox timeout 120 /bin/busybox sh -c '
                until /bin/busybox timeout 2 /bin/busybox wget -qO- "$0"; do /bin/busybox sleep 1; done
              ' http://{{ include "stowage.name" . }}-nodes.{{ include "stowage.nodesNamespace" . }}.svc:{{ include "stowage.agentPort" . }}/readyz ||
                echo "this node does not use the cache after 2 minutes; pulling from the upstreams"
              {{- end }}
          resources: {{ $resources }}
          securityContext: {{- include "stowage.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: program, mountPath: /stowage-prepull}
      containers:
        {{- range $index, $image := $images }}
        - name: image-{{ $index }}
          image: {{ quote $image }}
          # So that `kubectl rollout restart` follows a tag that has moved.
          imagePullPolicy: Always
          command: [/stowage-prepull/sleep, "2147483647"]
          workingDir: /
          env:
            # CUDA images ask NVIDIA's runtime for every GPU of the node.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources: {{ $resources }}
          securityContext: {{- include "stowage.restricted" $ | nindent 12 }}
          volumeMounts:
            - {name: program, mountPath: /stowage-prepull, readOnly: true}
        {{- end }}
      volumes:
        - name: program
          emptyDir: {}
{{- end }}
