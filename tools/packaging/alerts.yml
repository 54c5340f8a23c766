# Prometheus alerts for a gateway that is scraped as the job "postern".
groups:
  - name: postern
    rules:
      - alert: PosternDown
        expr: up{job="postern"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway does not answer, so no sandbox has a network.
      - alert: PosternHostIsShort
        expr: postern_host_shortage == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The host is short of {{ $labels.resource }}; nothing new starts, and guests are being stopped."
      - alert: PosternSandboxesWait
        expr: postern_sandboxes_waiting{cause=~"host_disk|damaged"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sandboxes cannot run ({{ $labels.cause }}); `postern ls --all` shows which."
      - alert: PosternTransitionsFail
        expr: increase(postern_transition_failures_total[10m]) > 2
        labels: {severity: critical}
        annotations:
          summary: "Sandboxes fail to {{ $labels.transition }}; check the journal, disk and memory."
      - alert: PosternWakesAreSlow
        expr: >-
          histogram_quantile(0.9, rate(postern_transition_seconds_bucket{transition="wake"}[15m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the wakes take over 5 seconds.
      - alert: PosternVmsEnd
        expr: increase(postern_transition_seconds_count{transition="stop"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Workers end by themselves; look for out-of-memory kills.
      - alert: PosternTurnsClientsAway
        expr: >-
          rate(postern_proxy_turned_away_total[5m]) > 0 or rate(postern_proxy_accept_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Connections are over --max-connections, a client's share, or the limit on open files.
      - alert: PosternLosesDecisions
        expr: increase(postern_decision_log_dropped_total{reason=~"disk|queue"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The decision log is incomplete ({{ $labels.reason }})."
      - alert: PosternDeniesMuch
        expr: sum by (instance) (rate(postern_decisions_total{verdict="deny"}[10m])) > 50
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A sandbox keeps trying what is denied; see `postern log --denied`.
      - alert: PosternCertificateExpires
        expr: postern_certificate_expiry_timestamp_seconds - time() < 2 * 86400
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The certificate is missing, or expires within two days.
      - alert: PosternCertificateIsNotRenewed
        expr: increase(postern_certificate_failures_total[3h]) > 2
        labels: {severity: warning}
        annotations:
          summary: Orders or new files keep failing; the journal says why.
