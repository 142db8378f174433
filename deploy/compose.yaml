# The daemon, InfluxDB and Grafana. See docs/deployment.md. No password has a default, and every port is on loopback.
services:
  softsense:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 2m
    environment:
      INFLUXDB_PASSWORD: ${INFLUXDB_PASSWORD:?set it in .env}
      SOFTSENSE_PASSWORD: ${SOFTSENSE_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:8050:8050"]
    tmpfs: [/tmp]
    volumes:
      - ./config:/etc/softsense:ro
      - softsense:/var/lib/softsense
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8050/healthz')"]
      interval: 30s
    depends_on: [influxdb]

  influxdb:
    image: influxdb:1.12
    restart: unless-stopped
    environment:
      INFLUXDB_REPORTING_DISABLED: "true"
      INFLUXDB_HTTP_AUTH_ENABLED: "true"
      INFLUXDB_DB: plant
      INFLUXDB_ADMIN_USER: admin
      INFLUXDB_ADMIN_PASSWORD: ${INFLUXDB_ADMIN_PASSWORD:?set it in .env}
      INFLUXDB_USER: softsense
      INFLUXDB_USER_PASSWORD: ${INFLUXDB_PASSWORD:?set it in .env}
      INFLUXDB_READ_USER: grafana
      INFLUXDB_READ_USER_PASSWORD: ${INFLUXDB_READ_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:8086:8086"]
    volumes:
      - influxdb:/var/lib/influxdb

  grafana:
    image: grafana/grafana:13.4
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_USERS_ALLOW_SIGN_UP: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      INFLUXDB_READ_PASSWORD: ${INFLUXDB_READ_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/softsense.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/softsense.yaml:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [influxdb]

volumes:
  softsense:
  influxdb:
  grafana:
