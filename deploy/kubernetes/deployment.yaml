apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchd
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: torchd
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables would start with TORCHD_ too
      # The drain's delay and timeout, 3 s to cancel, and 10 s for a bucket that hangs.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: torchd
          image: torchd
          args:
            - --access-file=/etc/torchd/access.yaml
            - --max-connection-age=2m
            - --drain-delay=10s
            - --drain-timeout=30s
          env:
            - name: TORCHD_REPLICA_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            - configMapRef: {name: torchd}
            - secretRef: {name: torchd-bucket}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The kubelet's gRPC probes know no TLS. With --tls-cert, use httpGet on the metrics port.
          startupProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 8001, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 8001, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 8Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: access, mountPath: /etc/torchd, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: access
          secret: {secretName: torchd-access, defaultMode: 0440}
        - name: scratch
          emptyDir: {}
