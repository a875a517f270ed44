# For daemons at known addresses. prometheus-kubernetes.yml finds pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: torchd
    static_configs:
      - targets: ["torchd:8002"]
