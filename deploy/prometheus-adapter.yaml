# Values for the prometheus-adapter chart. They give each pod the metric that the autoscaler reads:
# the mean time that its operations waited, and 0 while it has none.
rules:
  custom:
    - seriesQuery: quantd_build_info{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: quantd_queue_seconds}
      metricsQuery: >
        sum by (<<.GroupBy>>) (rate(quantd_phase_seconds_sum{phase="queue",<<.LabelMatchers>>}[2m]))
          / (sum by (<<.GroupBy>>) (rate(quantd_phase_seconds_count{phase="queue",<<.LabelMatchers>>}[2m])) > 0)
        or 0 * sum by (<<.GroupBy>>) (quantd_build_info{<<.LabelMatchers>>})
