# The example, with Prometheus and Grafana, on this machine's loopback alone:
#   docker compose -f deploy/docker/compose.yaml up
name: torchd

services:
  torchd:
    image: torchd
    pull_policy: build
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    # Admin calls need no token here. Before you publish these ports, use --access-file instead.
    command: [/models, --state-dir, /var/lib/torchd, --insecure-admin]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes:
      - ../example/digits:/models/digits:ro
      - state:/var/lib/torchd
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"] # an AOTInductor package is run from there
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s

  prometheus:
    image: prom/prometheus:v2.55.1
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../monitoring:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:11.3.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/torchd.json
    volumes:
      - ../monitoring/dashboard.json:/etc/dashboards/torchd.json:ro
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/torchd.yml:ro

volumes:
  state:
  metrics:
