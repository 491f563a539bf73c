groups:
  - name: doorstep
    rules:
      - alert: DoorstepAgentDown
        expr: up{job="doorstep"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Doorstep's agent on {{ $labels.instance }} is down, so its guests wait and get no metadata."

      - alert: DoorstepGuestsWaiting
        expr: doorstep_trouble{code="guests_waiting"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Doorstep's agent on {{ $labels.instance }} holds no lease, so its guests wait and get no metadata."

      - alert: DoorstepAgentStuck
        expr: doorstep_loop_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Doorstep's agent on {{ $labels.instance }} follows no changes."

      - alert: DoorstepNotServing
        expr: >-
          doorstep_trouble{code=~"attachment_missing|binding_missing|facts_missing|flows|flows_missing|gateway|haproxy|identity_missing|metadata_port_missing|nova_down|nova_failing|ovn_flows_missing|ovsdb_away|responder|southbound_away|starting|switch|switch_down"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Guests on {{ $labels.instance }} may get no metadata: {{ $labels.code }}."

      - alert: DoorstepNovaRefusing
        expr: doorstep_trouble{code=~"nova_refusing|wrong_secret"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nova refuses the requests of guests on {{ $labels.instance }}: {{ $labels.code }}."

      - alert: DoorstepNotTakenOver
        expr: doorstep_trouble{code="stock_agent"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "On {{ $labels.instance }} a stock agent's interfaces hold metadata ports. Take over or roll back."

      - alert: DoorstepPortsSkipped
        expr: doorstep_ports{state="skipped"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Ports on {{ $labels.instance }} get no metadata ({{ $value }}). doorstep status gives the reasons."

      - alert: DoorstepUnhealthy
        expr: doorstep_healthy == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Doorstep on {{ $labels.instance }} is not healthy. Run doorstep status there."

      - alert: DoorstepBackendDown
        expr: doorstep_backend_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.backend }}, a backend of {{ $labels.channel }}."

      - alert: DoorstepMetadataErrors
        expr: >-
          sum without (status) (rate(doorstep_requests_total{channel="metadata", status="5xx"}[5m]))
          / sum without (status) (rate(doorstep_requests_total{channel="metadata"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of metadata requests on {{ $labels.instance }} fail."

      # Every boot draws some 404s, so only a host with almost nothing else is suspect.
      - alert: DoorstepMetadataRefused
        expr: >-
          sum without (status) (rate(doorstep_requests_total{channel="metadata", status="4xx"}[5m]))
          / sum without (status) (rate(doorstep_requests_total{channel="metadata"}[5m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "More than 90% of metadata requests on {{ $labels.instance }} get a 4xx."

      # The agent and the issuer both export this.
      - alert: DoorstepCertificateExpiring
        expr: doorstep_certificate_expiry_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} has expired, or will within two weeks."

      - alert: DoorstepIssuerInputsWrong
        expr: doorstep_issuer_refused_inputs > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The issuer on {{ $labels.instance }} has a wrong file, or a key that its peers lack. See its log."

      - alert: DoorstepSlowPorts
        expr: histogram_quantile(0.9, rate(doorstep_port_ready_seconds_bucket[30m])) > 5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "New ports on {{ $labels.instance }} wait more than 5 s for Doorstep."

      - alert: DoorstepProcessRestarting
        expr: increase(doorstep_process_starts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Doorstep's {{ $labels.process }} on {{ $labels.instance }} keeps restarting."

      - alert: DoorstepGuestThrottled
        expr: rate(doorstep_throttled_requests_total{action="refused"}[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "A guest on {{ $labels.instance }} keeps exceeding its limits. The access log names it."
