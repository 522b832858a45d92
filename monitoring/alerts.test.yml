# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: lasting refusals of statements alert, and one chance queue does not
    interval: 15s
    input_series:
      - series: dbweir_statements_refused_total{instance="db", gate="lasting", class="default"}
        values: 0+600x20
      - series: dbweir_statements_refused_total{instance="db", gate="chance", class="default"}
        values: 0x8 200x12
    alert_rule_test:
      - alertname: DbweirRefusingStatements
        eval_time: 3m30s
        exp_alerts:
          - exp_labels: {instance: db, gate: lasting, severity: critical}
            exp_annotations:
              summary: Gate lasting on db refuses 40 statements a second.
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirrefusingstatements

  - name: a leak of connections alerts, and one refusal does not
    interval: 15s
    input_series:
      - series: dbweir_shed_for_headroom_total{instance="db", gate="leak"}
        values: 0+1x20
      - series: dbweir_shed_for_headroom_total{instance="db", gate="once"}
        values: 0x8 1x12
    alert_rule_test:
      - alertname: DbweirOutOfConnections
        eval_time: 3m30s
        exp_alerts:
          - exp_labels: {instance: db, gate: leak, severity: critical}
            exp_annotations:
              summary: >-
                The database behind gate leak on db is nearly out of connections, and the gate
                refuses the clients that hold the most.
              runbook: /usr/share/doc/dbweir/runbook.md#dbweiroutofconnections

  - name: a lasting storm alerts, and a short one or a trickle of refusals does not
    interval: 15s
    input_series:
      - series: dbweir_offered_total{instance="db", gate="storm", class="default"}
        values: 0+900x40
      - series: dbweir_offered_total{instance="db", gate="storm", class="ops"}
        values: 0+100x40
      - series: dbweir_shed_total{instance="db", gate="storm", class="default"}
        values: 0+670x20 13400x20
      - series: dbweir_offered_total{instance="db", gate="short", class="default"}
        values: 0+1000x40
      - series: dbweir_shed_total{instance="db", gate="short", class="default"}
        values: 0x4 900 1800x34
      - series: dbweir_offered_total{instance="db", gate="trickle", class="default"}
        values: 0+1000x40
      - series: dbweir_shed_total{instance="db", gate="trickle", class="default"}
        values: 0+40x40
      - series: dbweir_offered_total{instance="db", gate="idle", class="default"}
        values: 0x40
      - series: dbweir_shed_total{instance="db", gate="idle", class="default"}
        values: 0x40
    alert_rule_test:
      - {alertname: DbweirShedding, eval_time: 2m}
      - alertname: DbweirShedding
        eval_time: 3m30s
        exp_alerts:
          - exp_labels: {instance: db, gate: storm, severity: critical}
            exp_annotations:
              summary: Gate storm on db refuses 67% of new connections.
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirshedding
      - {alertname: DbweirShedding, eval_time: 7m}

  - name: saturation that the gate does not help alerts through calm moments, and a spike does not
    interval: 15s
    input_series:
      - series: dbweir_unhelped{instance="db", gate="main", reason="may_not_refuse_statements"}
        values: 0x8 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0x12
      - series: dbweir_unhelped{instance="db", gate="spike", reason="observing"}
        values: 0x12 1 1 1 0x20
    alert_rule_test:
      - {alertname: DbweirNotHelping, eval_time: 3m}
      - alertname: DbweirNotHelping
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: db, gate: main, reason: may_not_refuse_statements, severity: critical}
            exp_annotations:
              summary: "The database behind gate main on db is saturated, and the gate is not helping: may_not_refuse_statements."
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirnothelping
      - {alertname: DbweirNotHelping, eval_time: 8m}

  - name: failing open alerts when it goes on, and not for one incident
    interval: 15s
    input_series:
      - series: dbweir_fail_open_total{instance="db", gate="main", reason="longest_wait"}
        values: 0+1x20
      - series: dbweir_fail_open_total{instance="db", gate="main", reason="database_silent"}
        values: 0 500x19
    alert_rule_test:
      - {alertname: DbweirFailingOpen, eval_time: 1m}
      - alertname: DbweirFailingOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: db, gate: main, reason: longest_wait, severity: warning}
            exp_annotations:
              summary: "Gate main on db lets in what should wait: longest_wait."
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirfailingopen

  - name: a gate that stays detached alerts, and a restart does not
    interval: 15s
    input_series:
      - series: dbweir_attached{instance="db", gate="gone"}
        values: 1 0x10
      - series: dbweir_attached{instance="db", gate="restarted"}
        values: 1x5 0 1x4
    alert_rule_test:
      - alertname: DbweirDetached
        eval_time: 1m30s
        exp_alerts:
          - exp_labels: {instance: db, gate: gone, severity: warning}
            exp_annotations:
              summary: Gate gone on db is not attached to its database.
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirdetached

  - name: a breaker that keeps opening alerts even during a retry, and one pause does not
    interval: 15s
    input_series:
      - series: dbweir_breaker_open{instance="db", gate="main", reason="replays_missing"}
        values: 0x19 1 0 1 1 0 1x4 0 1x9 0
      - series: dbweir_breaker_open{instance="db", gate="main", reason="holders_idle"}
        values: 0x39 1 0
    alert_rule_test:
      - {alertname: DbweirBreakerOpen, eval_time: 7m}
      - alertname: DbweirBreakerOpen
        eval_time: 10m15s
        exp_alerts:
          - exp_labels: {instance: db, gate: main, reason: replays_missing, severity: warning}
            exp_annotations:
              summary: "Gate main on db keeps pausing: replays_missing."
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirbreakeropen

  - name: a dead daemon alerts, and a missed scrape or another job does not
    interval: 15s
    input_series:
      - series: up{job="dbweir", instance="db"}
        values: 1 0x10
      - series: up{job="dbweir", instance="restarted"}
        values: 1x5 0 1x4
      - series: up{job="node", instance="db"}
        values: 0x11
    alert_rule_test:
      - alertname: DbweirDown
        eval_time: 1m30s
        exp_alerts:
          - exp_labels: {job: dbweir, instance: db, severity: warning}
            exp_annotations:
              summary: The daemon on db does not answer.
              runbook: /usr/share/doc/dbweir/runbook.md#dbweirdown
