# The rules of ../prometheus/alerts.yaml, for the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: barca
  labels:
    release: kube-prometheus-stack # its Helm release's name, which that chart's Prometheus selects by
spec:
  groups:
    - name: barca
      rules:
        - alert: BarcaDown
          expr: up{job="barca"} == 0 or absent(up{job="barca"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The server does not answer, so no schedule fires.

        - alert: BarcaCannotLoad
          expr: barca_load_errors > 0 or barca_project_readable == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Some or all of the project cannot be loaded. The server's log says why.

        - alert: BarcaRunFailed
          expr: increase(barca_runs_total{status=~"failed|error|interrupted"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: A run ended as {{ $labels.status }}. See `barca history --status {{ $labels.status }}`.

        - alert: BarcaCheckFailed
          expr: increase(barca_check_failures_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: The data check {{ $labels.node }} failed. See `barca status --problems`.

        - alert: BarcaScheduleStopped
          expr: barca_schedule_stopped == 1
          labels: {severity: critical}
          annotations:
            summary: The schedule of {{ $labels.node }} failed max_failures times, and no longer fires.

        - alert: BarcaScheduleLate
          expr: barca_schedule_lag_seconds > 600 and changes(barca_schedule_lag_seconds[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: A tick of {{ $labels.node }} is {{ $value | humanizeDuration }} late.

        - alert: BarcaQueueStuck
          expr: barca_queue_oldest_seconds > 1800 and barca_queue_paused == 0
          labels: {severity: warning}
          annotations:
            summary: A run has waited {{ $value | humanizeDuration }} to start. See `barca queue`.

        - alert: BarcaQueuePaused
          expr: barca_queue_paused == 1
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: The queue has been paused for two hours. `barca queue resume` starts it.

        - alert: BarcaUploadsPending
          expr: barca_pending_uploads > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Some results exist only on the server, since the store did not take them.

        - alert: BarcaCacheOverLimit
          expr: barca_cache_bytes > barca_cache_limit_bytes
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Eviction cannot bring .barca/ under its limit. `barca gc --dry-run` says what it keeps.
