{{/* Short enough for a suffix, and for the hash in a StatefulSet's revision label. */}}
{{- define "stowage.name" -}}
{{- ternary .Release.Name (printf "%s-stowage" .Release.Name) (contains "stowage" .Release.Name) | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* Both take (list ROOT COMPONENT). */}}
{{- define "stowage.selector" -}}
app.kubernetes.io/name: stowage
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "stowage.labels" -}}
{{ include "stowage.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "stowage.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* The fields of every pod. Takes (list ROOT VALUES [SERVICE ACCOUNT]); VALUES has nodeSelector and
     tolerations. A pod without a service account gets no token. */}}
{{- define "stowage.pod" -}}
{{- $account := slice . 2 | first -}}
automountServiceAccountToken: {{ not (empty $account) }}
{{- with $account }}
serviceAccountName: {{ . }}
{{- end }}
enableServiceLinks: false
imagePullSecrets: {{ (first .).Values.imagePullSecrets | default list | toJson }}
nodeSelector: {{ (index . 1).nodeSelector | default dict | toJson }}
tolerations: {{ (index . 1).tolerations | default list | toJson }}
{{- with (first .).Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end -}}

{{- define "stowage.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* These four give "true" or nothing. The first accepts every spelling of true that Stowage does. */}}
{{- define "stowage.isOn" -}}
{{- if has (toString . | lower) (list "true" "yes" "on" "1") }}true{{ end -}}
{{- end -}}

{{- define "stowage.hasReplicas" -}}
{{- if gt (int .Values.replicas) 1 }}true{{ end -}}
{{- end -}}

{{- define "stowage.tlsRequired" -}}
{{- include "stowage.isOn" (get (.Values.config.tls | default dict) "required") -}}
{{- end -}}

{{/* The name of a value that turns a kind of login on, or nothing. */}}
{{- define "stowage.loginValue" -}}
{{- if .Values.htpasswdSecret }}htpasswdSecret
{{- else if get (.Values.config.auth | default dict) "oidc" }}config.auth.oidc
{{- else if get (.Values.config.tls | default dict) "client_cas" }}config.tls.client_cas
{{- end -}}
{{- end -}}

{{/* "true" if the cluster's service accounts log in. Stowage then needs a token to get their keys. */}}
{{- define "stowage.trustsOwnCluster" -}}
{{- range get (.Values.config.auth | default dict) "oidc" | default list -}}
{{-   if eq (toString .issuer) "kubernetes" }}true{{ end -}}
{{- end -}}
{{- end -}}

{{- define "stowage.keepsPodImages" -}}
{{- include "stowage.isOn" (get (.Values.config.kubernetes | default dict) "keep_pod_images") -}}
{{- end -}}

{{- define "stowage.hasBucket" -}}
{{- if get (.Values.config.s3 | default dict) "bucket" }}true{{ end -}}
{{- end -}}

{{/* The replicas' service account, or nothing. `helm upgrade --reuse-values` may lack the value. */}}
{{- define "stowage.serviceAccount" -}}
{{- $given := .Values.serviceAccount | default dict -}}
{{- if and $given.name $given.annotations -}}
{{-   fail "serviceAccount.annotations is for the account that the chart makes; annotate your own, or leave serviceAccount.name out" -}}
{{- else if $given.name }}{{ $given.name -}}
{{- else if or $given.annotations (include "stowage.keepsPodImages" .) (include "stowage.trustsOwnCluster" .) }}{{ include "stowage.name" . -}}
{{- end -}}
{{- end -}}

{{- define "stowage.keysSecret" -}}
{{- .Values.keysSecret | default (printf "%s-keys" (include "stowage.name" .)) -}}
{{- end -}}

{{/* The data of that Secret, as YAML. If the cluster has none, new keys are made and stored in
     .Values, so that every template gets the same ones. */}}
{{- define "stowage.keys" -}}
{{- if not (hasKey .Values "_keys") -}}
{{-   $keys := get (lookup "v1" "Secret" .Release.Namespace (include "stowage.keysSecret" .)) "data" | default dict -}}
{{-   if not (or .Values.keysSecret $keys) -}}
{{-     $ca := genCA (printf "Stowage CA %s" (randAlphaNum 8)) 7300 -}}
{{-     $keys = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "token.key" (randAlphaNum 64 | b64enc) -}}
{{-   end -}}
{{-   $_ := set .Values "_keys" $keys -}}
{{- end -}}
{{- get .Values "_keys" | toYaml -}}
{{- end -}}

{{/* Every name that a client may use, separated by spaces. */}}
{{- define "stowage.names" -}}
{{- $name := include "stowage.name" . -}}
{{- $service := printf "%s.%s" $name .Release.Namespace -}}
{{- $given := get (.Values.config.tls | default dict) "names" | default list -}}
{{- if kindIs "string" $given }}{{ $given = splitList "," (nospace $given) }}{{ end -}}
{{- $node := regexReplaceAll ":[0-9]+$" .Values.nodeAddress "" | trimAll "[]" -}}
{{- $names := list $node .Values.service.clusterIP $name $service (printf "%s.svc" $service) (printf "%s.svc.%s" $service .Values.haproxy.clusterDomain) -}}
{{- concat $names $given | compact | uniq | join " " -}}
{{- end -}}
