# Prometheus alert rules for tower-quota. They take each job to be one service, with one policy file.
groups:
  - name: tower-quota
    rules:
      - alert: TowerQuotaMisconfigured
        expr: sum by (job, policy) (increase(tower_quota_refusals_total{outcome="refused", reason="limiter-misconfigured"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "The rate limiter of {{ $labels.job }} answers requests with 500."
          description: "The server's log says how to fix it. With no policy label, a handler names a policy that does not exist."

      - alert: TowerQuotaFailingClosed
        expr: sum by (job, policy) (increase(tower_quota_refusals_total{outcome="refused", reason="limiter-unavailable"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Policy {{ $labels.policy }} of {{ $labels.job }} answers requests with 503."
          description: "Its store cannot be reached, and its on_failure is closed."

      - alert: TowerQuotaManyRefusals
        expr: |
          sum by (job, policy) (rate(tower_quota_decisions_total{outcome="refused"}[5m])) > 1
          and
          sum by (job, policy) (rate(tower_quota_decisions_total{outcome="refused"}[5m]))
            / sum by (job, policy) (rate(tower_quota_decisions_total[5m])) > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Policy {{ $labels.policy }} of {{ $labels.job }} refuses over a quarter of its requests."
          description: "Either a caller is flooding it, or its limit is too low. tower_quota_refusals_total has the reasons."

      - alert: TowerQuotaShedding
        expr: |
          sum by (job, policy) (rate(tower_quota_shed_total[2m])) > 0
          and
          sum by (job, policy) (rate(tower_quota_decisions_total{outcome="refused"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} is overloaded, and policy {{ $labels.policy }} sheds requests."
          description: "Add capacity, or find what has made the service slow."

      - alert: TowerQuotaEvicting
        expr: rate(tower_quota_evictions_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Policy {{ $labels.policy }} on {{ $labels.instance }} forgets callers' spending."
          description: "It has more keys than store.max_keys. Raise that, unless this is a flood of new keys."

      - alert: TowerQuotaReloadFailing
        expr: tower_quota_reload_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload its policies."
          description: "The old policies stay in force, and a restart may fail. The log has the error."

      - alert: TowerQuotaPoliciesDiffer
        expr: min by (job) (tower_quota_policies_version) != max by (job) (tower_quota_policies_version)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The instances of {{ $labels.job }} have different policies."
          description: "A rollout is stuck, or an instance has missed a reload. Compare their tower_quota_policies_version."

      - alert: TowerQuotaRedisDown
        expr: tower_quota_redis_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis."
          description: "on_failure decides, so limits are not shared. The log has the cause."

      - alert: TowerQuotaRedisFallingBack
        expr: rate(tower_quota_redis_fallbacks_total[5m]) > 0 and avg_over_time(tower_quota_redis_up[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps deciding without Redis."
          description: "Redis is out of memory, or its connection comes and goes."

      - alert: TowerQuotaRedisSlow
        expr: rate(tower_quota_redis_call_seconds_sum[5m]) / rate(tower_quota_redis_call_seconds_count[5m]) > 0.02
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Calls from {{ $labels.instance }} to Redis take {{ $value | humanizeDuration }} on average."
          description: "Requests wait for these calls. Look at Redis's load, the network, and the instance's own processor."

      - alert: TowerQuotaSpendingLost
        expr: increase(tower_quota_redis_lost_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has lost spending ({{ $labels.cause }})."
          description: "Some callers may get more than their quota. The log says more."

      - alert: TowerQuotaUsageLost
        expr: increase(tower_quota_usage_lost_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost usage ({{ $labels.cause }})."
          description: "Invoices will be short. tower-quota export says by how much."

      - alert: TowerQuotaUsageOverflow
        expr: sum by (job, policy) (increase(tower_quota_usage_overflow_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The ledger of policy {{ $labels.policy }} of {{ $labels.job }} takes no more new callers today."
          description: "The usage of further callers is summed in one row. Raise store.max_keys, unless this is a flood of new keys."

      - alert: TowerQuotaFileNotSaved
        expr: tower_quota_file_saved == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot save its store file."
          description: "Limits hold, but a restart would forget what is spent from now on. Check the disk."
