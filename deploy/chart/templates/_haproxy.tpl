{{/* deploy/haproxy.cfg with its EDIT lines filled in. A test keeps the rest the same. */}}
{{- define "stowage.haproxy" -}}
{{- $name := include "stowage.name" . -}}
{{- $required := include "stowage.tlsRequired" . -}}
{{- $names := include "stowage.names" . | splitList " " -}}
{{- $domain := printf "%s-replicas.%s.svc.%s" $name .Release.Namespace .Values.haproxy.clusterDomain -}}
global
    log stdout format raw local0 notice
    maxconn 4096
    ssl-default-bind-options ssl-min-ver TLSv1.2
    tune.bufsize 65536
    hard-stop-after {{ max 1 .Values.drainSeconds }}s

# Pods have cluster DNS, though nodes do not. While it is away, the last answers hold.
resolvers cluster
    parse-resolv-conf
    hold timeout 24h
    hold refused 24h
    hold other 24h

defaults
    mode http
    log global
    # Close to httplog, which a frontend that starts in TCP mode cannot have.
    log-format '%ci:%cp [%t] %ft %b/%s %Tt %ST %B %ts "%[capture.req.method] %[capture.req.uri] %[capture.req.ver]"'
    option dontlognull
    option splice-response

    # These bound silence, not the length of a transfer. The longest silence is a replica syncing
    # a pushed layer to disk. Keepalives find a machine that has vanished much sooner.
    timeout connect 2s
    timeout http-request 10s
    timeout http-keep-alive 30s
    timeout check 5s
    timeout client 10m
    timeout server 10m
    option srvtcpka
    srvtcpka-idle 10s
    srvtcpka-intvl 5s
    srvtcpka-cnt 3

    retries 3
    option redispatch 1
    option httpchk GET /readyz
    default-server weight 256 check inter 5s fastinter 1s downinter 2s fall 2 rise 2
    default-server resolvers cluster init-addr libc,none
    {{- if and $required .Values.tlsSecret }}
    default-server ssl verify required ca-file /run/stowage/tls/ca.crt verifyhost {{ first $names }}
    {{- else if $required }}
    default-server ssl verify required ca-file /run/stowage/tls/ca.crt verifyhost localhost
    {{- end }}

# A node's proxy stays ready without replicas: its 503 sends the node upstream at once.
frontend probe
    bind :::5001 v4v6
    monitor-uri /healthz

frontend stowage
    bind :::5000 v4v6{{ if $required }} ssl crt /run/stowage/tls/proxy.pem alpn http/1.1{{ end }}
    bind :::5443 v4v6 ssl crt /run/stowage/tls/proxy.pem alpn http/1.1
    bind abns@stowage-tls accept-proxy ssl crt /run/stowage/tls/proxy.pem alpn http/1.1

    # Port 5000 takes HTTP and TLS. HTTP is served on the spot. A connection that starts with a TLS
    # record goes once through the backend "tls", and comes back on the abns socket to be decrypted.
    # HAProxy 2.6 warns that this frontend "needs mode http"; the switch below gives it that.
    mode tcp
    tcp-request inspect-delay 10s
    tcp-request content set-var(txn.hello) bool(true) if !{ ssl_fc } { req.payload(0,1) -m bin 16 }
    tcp-request content switch-mode http unless { var(txn.hello) -m found }

    acl upstream always_false
    {{- range $key, $_ := include "stowage.upstreams" . | fromYaml }}
    {{- $host := regexReplaceAll "^https?://|/.*$" (lower $key) "" | trimSuffix ":443" }}
    {{- if not (regexMatch "^[][a-z0-9*:._-]+$" $host) }}
    {{-   fail (printf "the upstream %q is neither a host nor a pattern" $key) }}
    {{- else if contains "*" $host }}
    {{- /* As in Stowage, a pattern matches only what has a dot. */}}
    acl upstream var(txn.host) -i -m reg '^(?=.*[.]){{ regexQuoteMeta $host | replace "\\*" ".*" }}$'
    {{- else }}
    acl upstream var(txn.host) -i -m str {{ regexReplaceAll "^(index|registry-1)\\.docker\\.io$" $host "docker.io" }}
    {{- end }}
    {{- end }}
    acl own_ns url_param(ns),url_dec,field(1,:) -i -m str localhost 127.0.0.1
    {{- range $names }}
    acl own_ns url_param(ns),url_dec,field(1,:) -i -m {{ ternary "end" "str" (hasPrefix "*" .) }} {{ trimPrefix "*" . | squote }}
    {{- end }}
    {{- range .Values.haproxy.pushedPrefixes | default (list "") }}
    acl pushed path -m beg /v2/{{ . }}
    {{- end }}

    # Routing.
    acl reads method GET HEAD
    acl repository path -m reg ^/v2/.+/
    acl blob path -m reg /blobs/[^/]+$
    acl stateless path -m str /v2 /v2/ /token /v2/token /ca.crt /healthz /readyz /api/v1/info
    acl has_parts var(txn.name) -m sub /
    acl has_ns url_param(ns) -m len gt 0

    # Without this header, a replica on this machine would give every client loopback's rights.
    http-request set-header X-Forwarded-For %[src]
    http-request set-header X-Forwarded-Proto %[ssl_fc,iif(https,http)]

    # /v2/HOST/NAME and /v2/NAME?ns=HOST are one repository. In a path, HOST:PORT is HOST_PORT.
    http-request set-var(txn.name) 'path,field(3,/,0),regsub("/[^/]+/[^/]+$","")'
    http-request set-var(txn.host) 'path,field(3,/),regsub("_([0-9]+)$",":\1")' if has_parts
    http-request set-var(txn.name) var(txn.name),field(2,/,0) if upstream
    http-request set-var(txn.host) url_param(ns),url_dec if has_ns !own_ns

    http-request set-header X-Stowage-Key %[var(txn.host),lower]/%[var(txn.name)]
    http-request set-header X-Stowage-Key %[path,url_dec,word(-1,/)] if blob

    # No pull would find such an image again.
    http-request return status 403 content-type application/json string '{"errors":[{"code":"DENIED","message":"this fleet takes pushes only under the prefixes in its HAProxy config (acl pushed)"}]}' if repository !reads !upstream !pushed

    use_backend tls if { var(txn.hello) -m found }
    use_backend spread if stateless
    use_backend spread if reads repository upstream
    use_backend spread if reads repository !pushed
    {{- if include "stowage.hasBucket" . }}
    use_backend spread if repository
    {{- end }}
    default_backend first

backend tls
    mode tcp
    server self abns@stowage-tls send-proxy-v2 no-check no-ssl

backend spread
    balance hdr(X-Stowage-Key)
    hash-type consistent
    retry-on conn-failure empty-response
    {{- range until (int .Values.replicas) }}
    server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:5000 id {{ add1 . }}
    {{- end }}

backend first
    server {{ $name }}-0 {{ $name }}-0.{{ $domain }}:5000 no-check track spread/{{ $name }}-0
    {{- if include "stowage.hasBucket" . }}
    {{- range untilStep 1 (int .Values.replicas) 1 }}
    server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:5000 no-check track spread/{{ $name }}-{{ . }} backup
    {{- end }}
    {{- end }}
{{- end -}}
