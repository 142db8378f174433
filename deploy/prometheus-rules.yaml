# These watch the daemon. Alarms on the plant itself go out through the daemon's outputs.
groups:
  - name: softsense
    rules:
      - alert: SoftsenseDown
        expr: up{job="softsense"} == 0 or absent(up{job="softsense"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The softsense daemon does not answer, so the plant is not being watched."}
      - alert: SoftsenseMonitorStopped
        expr: softsense_monitor_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The monitor {{ $labels.monitor }} has stopped."}
      - alert: SoftsenseNoReadings
        expr: softsense_source_silent == 1
        labels: {severity: critical}
        annotations: {summary: "The monitor {{ $labels.monitor }} gets no new readings."}
      - alert: SoftsenseSourceFailing
        expr: softsense_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} source of {{ $labels.monitor }} cannot be read."}
      - alert: SoftsenseReadingsDropped
        expr: increase(softsense_readings_total{fate=~"late|future|unreadable"}[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Readings for {{ $labels.monitor }} keep arriving {{ $labels.fate }}."}
      - alert: SoftsenseOutputFailing
        expr: softsense_output_up == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The output {{ $labels.output }} is failing. Its records wait in the store."}
      - alert: SoftsenseRecordsRejected
        expr: delta(softsense_outbox_rejections[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "The output {{ $labels.output }} rejected records. See `softsense status`."}
      - alert: SoftsenseBackupFailing
        expr: softsense_backup_up == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The store cannot be backed up."}
      - alert: SoftsenseDiskFilling
        expr: softsense_store_free_bytes < 1e9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The store's disk has under 1 GB free. The daemon stops when it is full."}
