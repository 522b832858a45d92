# The runbook says what to do about each alert, and where its threshold comes from.
# The rules expect a scrape at least every 30 s, by a job called dbweir.
groups:
  - name: dbweir
    rules:
      - alert: DbweirShedding
        expr: >
          sum without (class) (rate(dbweir_shed_total[1m]))
          / sum without (class) (rate(dbweir_offered_total[1m])) > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            Gate {{ $labels.gate }} on {{ $labels.instance }} refuses
            {{ $value | humanizePercentage }} of new connections.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirshedding

      - alert: DbweirRefusingStatements
        expr: sum without (class) (rate(dbweir_statements_refused_total[1m])) > 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            Gate {{ $labels.gate }} on {{ $labels.instance }} refuses
            {{ $value | humanize }} statements a second.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirrefusingstatements

      # A calm second now and then would reset a plain `for`.
      - alert: DbweirNotHelping
        expr: avg_over_time(dbweir_unhelped[2m]) > 0.5
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            The database behind gate {{ $labels.gate }} on {{ $labels.instance }} is saturated,
            and the gate is not helping: {{ $labels.reason }}.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirnothelping

      # It goes by refusals, since pools that fill the server and stay as they are do no harm.
      - alert: DbweirOutOfConnections
        expr: rate(dbweir_shed_for_headroom_total[1m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            The database behind gate {{ $labels.gate }} on {{ $labels.instance }} is nearly out of
            connections, and the gate refuses the clients that hold the most.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweiroutofconnections

      - alert: DbweirFailingOpen
        expr: rate(dbweir_fail_open_total[1m]) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            Gate {{ $labels.gate }} on {{ $labels.instance }} lets in what should wait:
            {{ $labels.reason }}.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirfailingopen

      - alert: DbweirDetached
        expr: dbweir_attached == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Gate {{ $labels.gate }} on {{ $labels.instance }} is not attached to its database.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirdetached

      # The breaker closes for a moment at each retry, which would reset a plain `for`.
      - alert: DbweirBreakerOpen
        expr: avg_over_time(dbweir_breaker_open[5m]) > 0.5
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            Gate {{ $labels.gate }} on {{ $labels.instance }} keeps pausing:
            {{ $labels.reason }}.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirbreakeropen

      # A dead daemon has no series, so none of the above can fire.
      - alert: DbweirDown
        expr: up{job="dbweir"} == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer.
          runbook: /usr/share/doc/dbweir/runbook.md#dbweirdown
