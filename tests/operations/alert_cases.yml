rule_files: [../../packaging/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy host raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="doorstep", instance="hv"}', values: 1x60}
      - {series: 'doorstep_healthy{instance="hv"}', values: 1x60}
      - {series: 'doorstep_loop_age_seconds{instance="hv"}', values: 0x60}
      - {series: 'doorstep_backend_up{instance="hv"}', values: 1x60}
      - {series: 'doorstep_certificate_expiry_seconds{instance="hv"}', values: 9000000x60}
      - {series: 'doorstep_requests_total{instance="hv", channel="metadata", status="2xx"}', values: 0+100x60}
      - {series: 'doorstep_requests_total{instance="hv", channel="metadata", status="5xx"}', values: 0+1x60}
      - {series: 'doorstep_port_ready_seconds_bucket{instance="hv", le="1.0"}', values: 0+1x60}
      - {series: 'doorstep_port_ready_seconds_bucket{instance="hv", le="+Inf"}', values: 0+1x60}
      - {series: 'doorstep_process_starts_total{instance="hv"}', values: 1x60}
      - {series: 'doorstep_requests_total{instance="hv", channel="metadata", status="4xx"}', values: 0+100x60}
      - {series: 'doorstep_ports{instance="hv", state="skipped"}', values: 0x45 1x5 0x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 55m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="doorstep", instance="hv"}', values: 0x60}
      - {series: 'doorstep_healthy{instance="hv"}', values: 0x60}
      - {series: 'doorstep_trouble{instance="hv", code="wrong_secret"}', values: 1x60}
      - {series: 'doorstep_trouble{instance="hv", code="ovn_flows_missing"}', values: 1x60}
      - {series: 'doorstep_trouble{instance="hv", code="stock_agent"}', values: 1x60}
      - {series: 'doorstep_trouble{instance="hv", code="guests_waiting"}', values: 1x60}
      - {series: 'doorstep_ports{instance="hv", state="skipped"}', values: 1x60}
      - {series: 'doorstep_requests_total{instance="other", channel="metadata", status="4xx"}', values: 0+100x60}
      - {series: 'doorstep_trouble{instance="hv", code="restart_needed"}', values: 1x60}
      - {series: 'doorstep_loop_age_seconds{instance="hv"}', values: 0+60x60}
      - {series: 'doorstep_backend_up{instance="hv"}', values: 0x60}
      - {series: 'doorstep_requests_total{instance="hv", channel="metadata", status="2xx"}', values: 0+100x60}
      - {series: 'doorstep_requests_total{instance="hv", channel="metadata", status="5xx"}', values: 0+20x60}
      - {series: 'doorstep_port_ready_seconds_bucket{instance="hv", le="5.0"}', values: 0x60}
      - {series: 'doorstep_port_ready_seconds_bucket{instance="hv", le="10.0"}', values: 0+1x60}
      - {series: 'doorstep_port_ready_seconds_bucket{instance="hv", le="+Inf"}', values: 0+1x60}
      - {series: 'doorstep_process_starts_total{instance="hv"}', values: 0+1x60}
      - {series: 'doorstep_certificate_expiry_seconds{instance="hv"}', values: 900000x60}
      - {series: 'doorstep_issuer_refused_inputs{instance="id"}', values: 1x60}
      - {series: 'doorstep_throttled_requests_total{instance="hv", action="refused"}', values: 0+5x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="DoorstepAgentDown"}', value: 1}
          - {labels: '{alertname="DoorstepGuestsWaiting"}', value: 1}
          - {labels: '{alertname="DoorstepAgentStuck"}', value: 1}
          - {labels: '{alertname="DoorstepNotServing"}', value: 1}
          - {labels: '{alertname="DoorstepNovaRefusing"}', value: 1}
          - {labels: '{alertname="DoorstepNotTakenOver"}', value: 1}
          - {labels: '{alertname="DoorstepPortsSkipped"}', value: 1}
          - {labels: '{alertname="DoorstepMetadataRefused"}', value: 1}
          - {labels: '{alertname="DoorstepUnhealthy"}', value: 1}
          - {labels: '{alertname="DoorstepBackendDown"}', value: 1}
          - {labels: '{alertname="DoorstepMetadataErrors"}', value: 1}
          - {labels: '{alertname="DoorstepSlowPorts"}', value: 1}
          - {labels: '{alertname="DoorstepCertificateExpiring"}', value: 1}
          - {labels: '{alertname="DoorstepIssuerInputsWrong"}', value: 1}
          - {labels: '{alertname="DoorstepProcessRestarting"}', value: 1}
          - {labels: '{alertname="DoorstepGuestThrottled"}', value: 1}
