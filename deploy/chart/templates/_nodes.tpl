{{/* `helm upgrade --reuse-values` leaves out the values that the installed chart did not have, so
     the defaults of those are repeated in the templates. */}}

{{- define "stowage.nodesNamespace" -}}
{{- .Values.nodeConfig.namespace | default .Release.Namespace -}}
{{- end -}}

{{- define "stowage.agentPort" -}}
{{- .Values.nodeConfig.port | default 5091 | int -}}
{{- end -}}

{{/* A JSON list with a name for each node that may restart its runtime at one time. */}}
{{- define "stowage.restartLeases" -}}
{{- $restart := .Values.nodeConfig.restart | default dict -}}
{{- $names := list -}}
{{- if $restart.enabled -}}
{{-   range $restart.maxNodes | default 1 | int | until -}}
{{-     $names = append $names (printf "%s-restart-%d" (include "stowage.name" $) .) -}}
{{-   end -}}
{{- end -}}
{{- toJson $names -}}
{{- end -}}

{{/* Takes (list ROOT SCHEME PORT). */}}
{{- define "stowage.serviceUrl" -}}
{{- $address := (first .).Values.service.clusterIP -}}
{{- printf (ternary "%s://[%s]:%d" "%s://%s:%d" (contains ":" $address)) (index . 1) $address (int (last .)) -}}
{{- end -}}

{{/* The URL of the nodes' mirror, or nothing if the cluster assigns the address. HAProxy accepts
     TLS on both ports, but it costs less on tlsPort. */}}
{{- define "stowage.nodeUrl" -}}
{{- $service := .Values.service -}}
{{- $scheme := ternary "http" "https" (empty (or .Values.nodeConfig.tls (include "stowage.tlsRequired" .))) -}}
{{- if .Values.nodeAddress -}}
{{    $scheme }}://{{ .Values.nodeAddress }}
{{- else if $service.clusterIP -}}
{{-   $direct := and (eq $scheme "https") (eq (include "stowage.hasProxy" .) "true") -}}
{{-   include "stowage.serviceUrl" (list . $scheme (ternary $service.tlsPort $service.port $direct)) -}}
{{- end -}}
{{- end -}}

{{/* The Service's other port, which pods may also use in the names of pushed images. */}}
{{- define "stowage.nodeAlias" -}}
{{- $url := include "stowage.nodeUrl" . -}}
{{- if and (not .Values.nodeAddress) (hasPrefix "https" $url) -}}
{{-   range list .Values.service.port .Values.service.tlsPort -}}
{{-     $other := include "stowage.serviceUrl" (list $ "https" .) -}}
{{-     if ne $other $url }}{{ $other }}{{ end -}}
{{-   end -}}
{{- end -}}
{{- end -}}
