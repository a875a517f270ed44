# docs/reference/operations.md says what to do for each. The thresholds are starting points. Daemons with
# the same `job` and `namespace` count as one fleet.
groups:
  - name: torchd
    rules:
      - alert: TorchdDown
        expr: up{job="torchd"} == 0 or absent(up{job="torchd"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "The whole fleet" }} does not answer scrapes'

      - alert: TorchdNotReady
        expr: torchd_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready"

      - alert: TorchdErrors
        expr: |
          (
            sum by (job, namespace, model) (rate(torchd_model_errors_total[5m]))
            + (
              sum by (job, namespace, model) (rate(torchd_requests_total{
                code=~"DEADLINE_EXCEEDED|FAILED_PRECONDITION|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE|UNKNOWN"
              }[5m]))
              or 0 * sum by (job, namespace, model) (rate(torchd_requests_total[5m]))
            )
          ) / sum by (job, namespace, model) (rate(torchd_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail"

      - alert: TorchdSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, namespace, model, le) (rate(torchd_request_duration_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.model }} is {{ $value | humanizeDuration }}"

      - alert: TorchdSwapFailed
        expr: |
          sum by (job, namespace, model) (increase(torchd_swaps_total{result=~"failed|refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.model }} was refused or has failed"

      - alert: TorchdRolledBack
        expr: sum by (job, namespace, model) (increase(torchd_automatic_rollbacks_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} failed and was withdrawn"

      - alert: TorchdCheckpointStale
        expr: min by (job, namespace, model) (torchd_checkpoint_age_seconds) > 7 * 86400
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The weights of {{ $labels.model }} are {{ $value | humanizeDuration }} old"

      # Its floor rises, and not for the state of streams.
      - alert: TorchdMemoryEscaping
        expr: |
          min_over_time(torchd_scope_escaped_live_bytes[30m])
            - min_over_time(torchd_scope_escaped_live_bytes[30m] offset 30m) > 16 * 2^20
          unless min_over_time(torchd_open_streams[30m])
            > min_over_time(torchd_open_streams[30m] offset 30m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} keeps memory from its requests"

      # By digest, since replicas with --read-only each count their own versions.
      - alert: TorchdVersionsDiffer
        expr: |
          count by (job, namespace, model) (
            count by (job, namespace, model, digest) (torchd_model_info)
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replicas serve {{ $value }} sets of weights for {{ $labels.model }}"

      - alert: TorchdReplicaBehind
        expr: torchd_model_behind == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load a version of {{ $labels.model }}"

      - alert: TorchdBucketDown
        expr: min by (job, namespace) (torchd_store_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The bucket does not answer, so nothing can be changed and no replica can start"
