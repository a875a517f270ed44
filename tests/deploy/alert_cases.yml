# For `promtool test rules`. In each case, "bad" must fire and "good" must not.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="torchd",instance="bad"}', values: 0x90}
      - {series: 'up{job="torchd",instance="good"}', values: 1x88 0 0}
      - {series: 'torchd_ready{instance="bad"}', values: 0x90}
      - {series: 'torchd_ready{instance="good"}', values: 1x80 0x9}

      - {series: 'torchd_requests_total{model="bad",code="OK"}', values: 0+90x90}
      - {series: 'torchd_requests_total{model="bad",code="RESOURCE_EXHAUSTED"}', values: 0+10x90}
      - {series: 'torchd_model_errors_total{model="bad"}', values: 0x90}
      - {series: 'torchd_requests_total{model="raises",code="INVALID_ARGUMENT"}', values: 0+10x90}
      - {series: 'torchd_model_errors_total{model="raises"}', values: 0+10x90}
      # Its clients' mistakes.
      - {series: 'torchd_requests_total{model="good",code="INVALID_ARGUMENT"}', values: 0+10x90}
      - {series: 'torchd_model_errors_total{model="good"}', values: 0x90}

      - {series: 'torchd_request_duration_seconds_bucket{model="bad",le="1"}', values: 0+90x90}
      - {series: 'torchd_request_duration_seconds_bucket{model="bad",le="5"}', values: 0+100x90}
      - {series: 'torchd_request_duration_seconds_bucket{model="bad",le="+Inf"}', values: 0+100x90}
      - {series: 'torchd_request_duration_seconds_bucket{model="good",le="1"}', values: 0+999x90}
      - {series: 'torchd_request_duration_seconds_bucket{model="good",le="5"}', values: 0+1000x90}
      - {series: 'torchd_request_duration_seconds_bucket{model="good",le="+Inf"}', values: 0+1000x90}

      - {series: 'torchd_swaps_total{model="bad",result="refused"}', values: 0x85 1x4}
      - {series: 'torchd_swaps_total{model="good",result="refused"}', values: 0x10 1x79}
      - {series: 'torchd_swaps_total{model="good",result="success"}', values: 0+1x90}
      - {series: 'torchd_automatic_rollbacks_total{model="bad"}', values: 0x85 1x4}
      - {series: 'torchd_automatic_rollbacks_total{model="good"}', values: 0x10 1x79}

      - {series: 'torchd_checkpoint_age_seconds{model="bad"}', values: 700000+60x90}
      - {series: 'torchd_checkpoint_age_seconds{model="good"}', values: 500000+60x90}

      - {series: 'torchd_scope_escaped_live_bytes{model="bad"}', values: 0+1000000x90}
      - {series: 'torchd_open_streams{model="bad"}', values: 2x90}
      - {series: 'torchd_scope_escaped_live_bytes{model="good"}', values: 900000000x90}
      - {series: 'torchd_scope_escaped_live_bytes{model="streams"}', values: 0+1000000x90}
      - {series: 'torchd_open_streams{model="streams"}', values: 0+1x90}

      - {series: 'torchd_model_info{model="bad",instance="a",digest="1"}', values: 1x90}
      - {series: 'torchd_model_info{model="bad",instance="b",digest="2"}', values: 1x90}
      - {series: 'torchd_model_info{model="good",instance="a",digest="1",version="1"}', values: 1x90}
      - {series: 'torchd_model_info{model="good",instance="b",digest="1",version="4"}', values: 1x90}
      - {series: 'torchd_model_info{model="good",namespace="staging",digest="2"}', values: 1x90}
      - {series: 'torchd_model_behind{model="bad"}', values: 1x90}
      - {series: 'torchd_model_behind{model="good"}', values: 0x88 1 1}
      - {series: 'torchd_store_up{namespace="bad"}', values: 0x90}
      - {series: 'torchd_store_up{namespace="good"}', values: 1x88 0 0}
    promql_expr_test:
      - expr: count by (alertname, instance, model, namespace) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TorchdDown",instance="bad"}', value: 1}
          - {labels: '{alertname="TorchdNotReady",instance="bad"}', value: 1}
          - {labels: '{alertname="TorchdErrors",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdErrors",model="raises"}', value: 1}
          - {labels: '{alertname="TorchdSlow",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdSwapFailed",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdRolledBack",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdCheckpointStale",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdMemoryEscaping",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdVersionsDiffer",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdReplicaBehind",model="bad"}', value: 1}
          - {labels: '{alertname="TorchdBucketDown",namespace="bad"}', value: 1}
  # No pod is running.
  - promql_expr_test:
      - expr: ALERTS{alertstate="firing"} > bool 0
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="TorchdDown",alertstate="firing",job="torchd",severity="critical"}', value: 1}
