# Replicas never talk to one another.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: torchd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: torchd
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {torchd-client: "true"}
      ports: [{port: http}, {port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 443}] # the bucket; change it if yours has another port
