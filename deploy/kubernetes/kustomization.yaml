# docs/reference/operations.md says which files to put in secrets/ first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - services.yaml
  - scaling.yaml
  - network-policy.yaml

images:
  - name: torchd
    newName: registry.example/torchd
    newTag: 0.1.0

configMapGenerator:
  - name: torchd
    literals:
      - TORCHD_STORE=s3://models/torchd
      - TORCHD_POLL_INTERVAL=2s
      - TORCHD_LOG_FORMAT=json
      - AWS_REGION=us-east-1
      - AWS_EC2_METADATA_DISABLED=true

secretGenerator:
  - name: torchd-bucket
    envs: [secrets/bucket.env]
  - name: torchd-access
    files: [access.yaml, secrets/ops.token]
    options:
      disableNameSuffixHash: true # torchd rereads these, so no pod need restart
