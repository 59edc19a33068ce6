identity:
  api_key: header:x-api-key
  tenant: extension

exempt:
  - paths: [/healthz]

policy:
  - name: per-ip
    limit: 60/min
    burst: 10

  - name: per-key
    key: api_key
    limit: 1000/day
    missing: skip

  - name: write-heavy
    key: tenant
    methods: [POST, PUT, PATCH, DELETE]
    limit: 5/min
    algorithm: sliding-window
    missing: reject
    reason: tenant-write-rate
    title: Write quota exhausted
    detail: The tenant write quota is exhausted.

  - name: search
    key: [ip, route]
    paths:
      - /search
      - /orders/{id}/export
    limit: 3/min
