apiVersion: 1
datasources:
  - name: softsense
    uid: softsense
    type: influxdb
    access: proxy
    url: http://influxdb:8086
    user: grafana
    isDefault: true
    jsonData:
      dbName: plant
      httpMode: POST
    secureJsonData:
      password: $INFLUXDB_READ_PASSWORD
