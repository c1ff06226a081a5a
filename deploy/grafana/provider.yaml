apiVersion: 1
providers:
  - {name: kvgate, type: file, options: {path: /etc/grafana/dashboards}}
