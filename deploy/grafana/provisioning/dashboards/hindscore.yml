apiVersion: 1
providers:
  - name: Hindscore
    type: file
    options: {path: /etc/grafana/dashboards}
