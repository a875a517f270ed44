apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: torchd
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: torchd, version: "1", autoSelect: true}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example/torchd:0.1.0
      args: [/mnt/models, --read-only, "--http=0.0.0.0:8080", "--grpc=0.0.0.0:9000"]
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
