# Example Prometheus alerts for the nodes of a cluster, in addition to alerts.yml.
groups:
  - name: postern-cluster
    rules:
      - alert: PosternNodeIsHalted
        expr: postern_cluster_tenure_seconds == 0
        labels: {severity: critical}
        annotations:
          summary: The node has lost the database, and its sandboxes are paused.
      - alert: PosternNodeIsLost
        expr: max(postern_cluster_nodes{state="lost"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A node's lease has run out; see `postern node ls`.
      - alert: PosternUploadsFallBehind
        expr: min_over_time(postern_cluster_unsent_layers[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Versions have been only on this node for 15 minutes; the journal says why.
      - alert: PosternRecoveredAnOlderVersion
        expr: increase(postern_recoveries_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox lost its latest state with its node; `postern inspect` says so.
