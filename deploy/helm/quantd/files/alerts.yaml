# docs/operations.md says what each asks of the operator.
groups:
  - name: quantd
    rules:
      - alert: QuantdDown
        expr: up{job="quantd"} == 0 or absent(up{job="quantd"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "quantd {{ $labels.instance }} cannot be scraped"}
      - alert: QuantdDeviceLost
        # The pod restarts within a minute, and the alert must outlast that.
        expr: min_over_time(quantd_device_up[15m]) == 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.device }} of {{ $labels.instance }} went out of service"}
      - alert: QuantdInternalErrors
        expr: sum by (instance) (increase(quantd_calls_total{status="INTERNAL"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Calls to {{ $labels.instance }} fail inside the server"}
      - alert: QuantdRefusingWork
        expr: sum by (instance) (rate(quantd_calls_total{status="RESOURCE_EXHAUSTED"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps refusing calls at a limit"}
      - alert: QuantdQueueSlow
        expr: >
          histogram_quantile(0.9, sum by (instance, le) (
            rate(quantd_phase_seconds_bucket{phase="queue"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Operations wait long on {{ $labels.instance }}"}
      - alert: QuantdWeightsThrashing
        expr: >
          sum by (instance) (rate(quantd_weights_lookups_total{result="miss"}[5m]))
            / sum by (instance) (rate(quantd_weights_lookups_total[5m])) > 0.05
          and on (instance) rate(quantd_weights_evictions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The weights in use do not fit on {{ $labels.instance }}"}
      - alert: QuantdUnauthenticated
        expr: sum by (instance) (rate(quantd_calls_total{status="UNAUTHENTICATED"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps getting calls without a valid token"}
      - alert: QuantdReloadFailing
        expr: quantd_reload_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has faulty {{ $labels.files }} files"}
      - alert: QuantdCertificateExpiring
        expr: quantd_certificate_expiry_timestamp_seconds - time() < 3 * 86400
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.instance }} expires within 3 days"}
      - alert: QuantdConnectionsFull
        expr: rate(quantd_connections_turned_away_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps closing connections at its limit"}
