groups:
  - name: latentgate
    rules:
      - alert: LatentgateAbsent
        expr: absent(latentgate_broker_up)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No gateway is being scraped.}
      - alert: LatentgateBrokerDown
        expr: latentgate_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis does not answer {{ $labels.instance }}."}
      - alert: LatentgateStoreFull
        expr: latentgate_store_used_bytes > 0.9 * (latentgate_store_limit_bytes > 0)
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Redis is nearly full: raise maxmemory or lower --max-stored-mb."}
      # A pool at zero with nothing waiting is as it should be, and one that wakes takes minutes.
      - alert: LatentgateNoWorkers
        expr: >-
          max by (namespace, model) (latentgate_jobs{state="waiting"}) > 0
          and max by (namespace, model) (latentgate_workers) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Jobs wait for {{ $labels.model }}, which has no worker."}
      - alert: LatentgateServerErrors
        expr: >-
          sum by (namespace) (rate(latentgate_http_responses_total{route=~"/v1/.*", status=~"5.."}[5m]))
          > 0.05 * sum by (namespace) (rate(latentgate_http_responses_total{route=~"/v1/.*"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of API requests get a 5xx.}
      - alert: LatentgateSlowQueue
        expr: >-
          histogram_quantile(0.95,
          sum by (namespace, model, le) (rate(latentgate_queue_wait_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Jobs for {{ $labels.model }} wait over 30 s: add workers."}
      - alert: LatentgateEngineErrors
        expr: sum by (namespace, model) (increase(latentgate_worker_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The engine of {{ $labels.model }} raised: see its workers' logs."}
      - alert: LatentgateFailovers
        expr: sum by (namespace, model) (increase(latentgate_worker_failovers_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Jobs for {{ $labels.model }} keep losing their workers."}
      - alert: LatentgateKvCacheFull
        expr: sum by (namespace, model) (rate(latentgate_worker_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} keeps preempting: raise --kv-cache-mb."}
