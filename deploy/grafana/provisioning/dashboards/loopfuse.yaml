apiVersion: 1
providers:
  - {name: loopfuse, type: file, options: {path: /var/lib/grafana/dashboards}}
