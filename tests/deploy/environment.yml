# Kubernetes' API server, for the tests that only `./run test --all` runs.
name: torchd-kubernetes
channels:
  - conda-forge
dependencies:
  - etcd=3
  - kubernetes-client=1.34
  - kubernetes-server=1.34
