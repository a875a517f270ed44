apiVersion: 1
providers:
  - name: torchd
    type: file
    options:
      path: /etc/dashboards
