apiVersion: 1
providers:
  - name: softsense
    folder: softsense
    type: file
    options:
      path: /etc/grafana/dashboards
