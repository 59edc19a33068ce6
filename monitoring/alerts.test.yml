# Run with: promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the first request that finds the limiter misconfigured
    interval: 1m
    input_series:
      - series: 'tower_quota_refusals_total{job="api",instance="a",policy="p",outcome="refused",reason="limiter-misconfigured"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="TowerQuotaMisconfigured"}', value: 1 }]

  - name: the first request that fails closed
    interval: 1m
    input_series:
      - series: 'tower_quota_refusals_total{job="api",instance="a",policy="p",outcome="refused",reason="limiter-unavailable"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="TowerQuotaFailingClosed"}', value: 1 }]

  - name: half of the requests refused for a quarter of an hour
    interval: 1m
    input_series:
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="p",outcome="refused"}'
        values: 0+600x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="p",outcome="admitted"}'
        values: 0+600x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{alertname="TowerQuotaManyRefusals"}', value: 1 }]

  - name: five minutes of shedding
    interval: 1m
    input_series:
      - series: 'tower_quota_shed_total{job="api",instance="a",policy="load",priority="low"}'
        values: 0+30x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="load",outcome="refused"}'
        values: 0+30x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: [{ labels: '{alertname="TowerQuotaShedding"}', value: 1 }]

  - name: steady evictions
    interval: 1m
    input_series:
      - series: 'tower_quota_evictions_total{job="api",instance="a",policy="p"}'
        values: 0+100x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{alertname="TowerQuotaEvicting"}', value: 1 }]

  - name: a failed reload that nobody mends
    interval: 1m
    input_series:
      - series: 'tower_quota_reload_failing{job="api",instance="a"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="TowerQuotaReloadFailing"}', value: 1 }]

  - name: an instance that misses a reload
    interval: 1m
    input_series:
      - series: 'tower_quota_policies_version{job="api",instance="a"}'
        values: 7x60
      - series: 'tower_quota_policies_version{job="api",instance="b"}'
        values: 7x9 8x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 24m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{alertname="TowerQuotaPoliciesDiffer"}', value: 1 }]

  - name: two minutes without Redis
    interval: 1m
    input_series:
      - series: 'tower_quota_redis_up{job="api",instance="a"}'
        values: 1x9 0x50
      - series: 'tower_quota_redis_fallbacks_total{job="api",instance="a"}'
        values: 0x9 0+100x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="TowerQuotaRedisDown"}', value: 1 }]

  - name: a Redis that is up but decides nothing
    interval: 1m
    input_series:
      - series: 'tower_quota_redis_up{job="api",instance="a"}'
        values: 1x60
      - series: 'tower_quota_redis_fallbacks_total{job="api",instance="a"}'
        values: 0+100x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="TowerQuotaRedisFallingBack"}', value: 1 }]

  - name: calls that take 30 ms
    interval: 1m
    input_series:
      - series: 'tower_quota_redis_call_seconds_sum{job="api",instance="a"}'
        values: 0+30x60
      - series: 'tower_quota_redis_call_seconds_count{job="api",instance="a"}'
        values: 0+1000x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="TowerQuotaRedisSlow"}', value: 1 }]

  - name: the first loss of spending
    interval: 1m
    input_series:
      - series: 'tower_quota_redis_lost_total{job="api",instance="a",cause="backlog-full"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="TowerQuotaSpendingLost"}', value: 1 }]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []
    alert_rule_test:
      - alertname: TowerQuotaSpendingLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: api, instance: a, cause: backlog-full }
            exp_annotations:
              summary: a has lost spending (backlog-full).
              description: Some callers may get more than their quota. The log says more.

  - name: the first loss of usage
    interval: 1m
    input_series:
      - series: 'tower_quota_usage_lost_total{job="api",instance="a",cause="backlog-full"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="TowerQuotaUsageLost"}', value: 1 }]

  - name: the first caller that the ledger has no room for
    interval: 1m
    input_series:
      - series: 'tower_quota_usage_overflow_total{job="api",instance="a",policy="p"}'
        values: 0x9 1x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="TowerQuotaUsageOverflow"}', value: 1 }]

  - name: two minutes in which the file cannot be saved
    interval: 1m
    input_series:
      - series: 'tower_quota_file_saved{job="api",instance="a"}'
        values: 1x9 0x50
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: [{ labels: '{alertname="TowerQuotaFileNotSaved"}', value: 1 }]

  - name: ordinary refusals, shadow mode, a short outage, a quick rollout and a restart raise nothing
    interval: 1m
    input_series:
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="p",outcome="admitted"}'
        values: 0+6000x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="p",outcome="refused"}'
        values: 0+600x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="login",outcome="admitted"}'
        values: 0+1x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="login",outcome="refused"}'
        values: 0+5x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="load",outcome="refused"}'
        values: 0x60
      - series: 'tower_quota_decisions_total{job="api",instance="a",policy="load",outcome="shadow-refused"}'
        values: 0+600x60
      - series: 'tower_quota_shed_total{job="api",instance="a",policy="load",priority="low"}'
        values: 0+600x60
      - series: 'tower_quota_refusals_total{job="api",instance="a",policy="trial",outcome="shadow-refused",reason="limiter-misconfigured"}'
        values: 0+10x60
      - series: 'tower_quota_redis_up{job="api",instance="a"}'
        values: 1x9 0 1x49
      - series: 'tower_quota_redis_fallbacks_total{job="api",instance="a"}'
        values: 0x9 500x50
      - series: 'tower_quota_redis_call_seconds_sum{job="api",instance="a"}'
        values: 0+1x30 30x29
      - series: 'tower_quota_redis_call_seconds_count{job="api",instance="a"}'
        values: 0+1000x30 30000x29
      - series: 'tower_quota_redis_lost_total{job="api",instance="a",cause="unconfirmed"}'
        values: 3x29 0x30
      - series: 'tower_quota_reload_failing{job="api",instance="a"}'
        values: 0x9 1x2 0x47
      - series: 'tower_quota_policies_version{job="api",instance="a"}'
        values: 7x9 8x50
      - series: 'tower_quota_policies_version{job="api",instance="b"}'
        values: 7x14 8x45
      - series: 'tower_quota_policies_version{job="other",instance="c"}'
        values: 9x60
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 59m
        exp_samples: []
