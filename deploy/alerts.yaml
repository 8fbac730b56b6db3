# Prometheus rules for Stowage. Add this file to `rule_files`, or put `groups` under the `spec` of a
# PrometheusRule. StowageDown expects a scrape job whose name contains "stowage".
groups:
  - name: stowage
    rules:
      - alert: StowageDown
        expr: up{job=~".*stowage.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer; nodes pull from upstreams, or fail."

      # The gauge keeps its last value while nobody pulls, so it must also be failing now.
      - alert: StowageUpstreamDown
        expr: >
          stowage_upstream_up == 0
          and (increase(stowage_upstream_failures_total[10m]) > 0
            or increase(stowage_upstream_failed_fetches_total[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pulls from {{ $labels.upstream }} fail unless they are cached; stowage status says why."

      - alert: StowageRateLimitLow
        expr: >
          stowage_upstream_rate_limit_remaining < 10
          and increase(stowage_upstream_requests_total[1h]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} allows {{ $value }} more pulls; give it a login."

      # A full cache is normal. A folder full of what cannot be evicted is not.
      - alert: StowageDiskFull
        expr: >
          (stowage_disk_used_bytes - stowage_disk_evictable_bytes) / stowage_disk_limit_bytes > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Pushed and pinned images fill {{ $labels.instance }}; remove some or add room."

      - alert: StowageNotStoring
        expr: increase(stowage_unstored_streams_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} passes layers through unstored; check its disk."

      - alert: StowageDamagedBlobs
        expr: increase(stowage_damaged_blobs_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged files; run stowage verify."

      - alert: StowageServerErrors
        expr: >
          sum without (route, status) (rate(stowage_requests_total{route!="other",status="5xx"}[10m]))
          / sum without (route, status) (rate(stowage_requests_total{route!="other"}[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of registry requests to {{ $labels.instance }} fail; see its log."

      - alert: StowageCertificateExpiring
        expr: stowage_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within a week."

      - alert: StowageNodeBypassesCache
        expr: stowage_node_uses_cache == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pulls on {{ $labels.instance }} bypass the cache: {{ $labels.reason }}."

      # A member counts as down while it is listed and does not answer.
      - alert: StowagePeersDown
        expr: stowage_peer_members_down > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} of its peers; its log says why."
