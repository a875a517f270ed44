# It balances connections, which suits REST and torchctl.
apiVersion: v1
kind: Service
metadata:
  name: torchd
spec:
  selector:
    app.kubernetes.io/name: torchd
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# A gRPC client keeps one connection, so it needs every pod's address to balance its calls.
apiVersion: v1
kind: Service
metadata:
  name: torchd-pods
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: torchd
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
