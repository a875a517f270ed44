apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: torchd
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: torchd}
  minReplicas: 3
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 65}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60 # loading a version is a burst of CPU on every pod at once
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchd
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: torchd
