# promtool test rules deploy/prometheus/alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a restart is no outage, but five minutes are
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1 0 0 1 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="BarcaDown"}', value: 1}]}

  - name: a pod that is gone is an outage too
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="BarcaDown"}', value: 1}]}

  - name: a file stays broken
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_load_errors', values: 0 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m}
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="BarcaCannotLoad"}', value: 1}]}

  - name: a failure alerts for a while, and a cancelled run does not
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_runs_total{status="failed"}', values: 0x5 1x30}
      - {series: 'barca_runs_total{status="cancelled"}', values: 0+1x36}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="BarcaRunFailed"}', value: 1}]}
      - {expr: *firing, eval_time: 25m}

  - name: a restart resets the counters, and is no failure
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_runs_total{status="failed"}', values: 3x20 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 25m}

  - name: a check fails
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_check_failures_total{node="p.py:has_rows"}', values: 0 0 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: [{labels: '{alertname="BarcaCheckFailed"}', value: 1}]}

  - name: a schedule gives up, and is mended
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_schedule_stopped{node="p.py:nightly"}', values: 0 1 1 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: [{labels: '{alertname="BarcaScheduleStopped"}', value: 1}]}
      - {expr: *firing, eval_time: 3m}

  - name: one late tick of a weekly job does not alert all week
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_schedule_lag_seconds{node="p.py:weekly"}', values: 0x5 900x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="BarcaScheduleLate"}', value: 1}]}
      - {expr: *firing, eval_time: 40m}

  - name: a run waits too long
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_queue_oldest_seconds', values: 0+60x40}
      - {series: 'barca_queue_paused', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - {expr: *firing, eval_time: 32m, exp_samples: [{labels: '{alertname="BarcaQueueStuck"}', value: 1}]}

  - name: a paused queue is not stuck, but may be forgotten
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_queue_oldest_seconds', values: 0+60x130}
      - {series: 'barca_queue_paused', values: 1x130}
    promql_expr_test:
      - {expr: *firing, eval_time: 60m}
      - {expr: *firing, eval_time: 121m, exp_samples: [{labels: '{alertname="BarcaQueuePaused"}', value: 1}]}

  - name: the store stays away
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_pending_uploads', values: 2x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="BarcaUploadsPending"}', value: 1}]}

  - name: the cache stays too large
    interval: 1m
    input_series:
      - {series: 'up{job="barca"}', values: 1x200}
      - {series: 'barca_cache_bytes', values: 11x40}
      - {series: 'barca_cache_limit_bytes', values: 10x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="BarcaCacheOverLimit"}', value: 1}]}
