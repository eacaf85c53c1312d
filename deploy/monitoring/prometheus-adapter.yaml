# Values for the prometheus-adapter chart: the metric on which the covidnets chart autoscales.
rules:
  custom:
    - seriesQuery: nv_inference_queue_duration_us{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: .*, as: covidnets_queue_seconds}
      # The mean wait at the step where requests wait longest.
      metricsQuery: >-
        max by (<<.GroupBy>>) (
          rate(nv_inference_queue_duration_us{<<.LabelMatchers>>}[2m])
          / clamp_min(rate(nv_inference_request_success{<<.LabelMatchers>>}[2m]), 0.001)
        ) / 1e6
