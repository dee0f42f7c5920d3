# Alerts about a job are summed over its hosts, so each fires once. Test them with: promtool test rules alerts_test.yml
groups:
  - name: ndtrace-jobs
    rules:
      - alert: NdtraceJobStalled
        expr: |
          (max by (job_name, uid) (ndtrace_job_stalled_seconds) > 0)
              * on (job_name, uid) group_right max by (job_name, uid, rank, host) (ndtrace_job_culprit{kind="stall"})
            or on (job_name, uid) max by (job_name, uid) (ndtrace_job_stalled_seconds) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has been stalled for {{ $value | humanizeDuration }}.\
            {{ if $labels.host }} The culprit is rank {{ $labels.rank }} on {{ $labels.host }}.{{ end }}"
          action: "`ndtrace-cli hang` names the ranks that the others wait for."

      - alert: NdtraceStraggler
        expr: max by (job_name, uid, rank, host) (ndtrace_job_culprit{kind="straggler"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} is inferred to wait for rank {{ $labels.rank }} on {{ $labels.host }}."
          action: "`ndtrace-cli start --steps 10`, and then `fetch`, tells why."

      - alert: NdtraceProcessesSilent
        expr: sum by (job_name, uid) (ndtrace_job_silent_processes) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} goes on with {{ $value }} of its processes dead or unresponsive."
          action: "`ndtrace-cli status` names them."

      # Medians, so that a checkpoint or an evaluation moves neither side.
      - alert: NdtraceJobSlowed
        expr: |
          max by (job_name, uid) (quantile_over_time(0.5, ndtrace_job_step_seconds[10m]))
            / max by (job_name, uid) (quantile_over_time(0.5, ndtrace_job_step_seconds[1h] offset 10m)) - 1 > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The steps of job {{ $labels.job_name }} take {{ $value | humanizePercentage }} longer than before."
          action: "`ndtrace-cli start --steps 10`, and then `fetch`, tells why."

      - alert: NdtraceJobCaptured
        expr: max by (job_name, uid) (increase(ndtrace_job_automatic_captures_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Job {{ $labels.job_name }} slowed, and was recorded automatically."
          action: "`ndtrace-cli status` has the verdict."

      - alert: NdtraceRecordsLost
        expr: |
          sum by (job_name, uid) (increase(ndtrace_rank_lost_operations_total[10m])) > 0
            or sum by (job_name, uid) (delta(ndtrace_rank_lost_records[10m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "ndtrace is losing records of job {{ $labels.job_name }}."
          action: "A report counts the losses by cause."

      - alert: NdtraceClockUncertain
        expr: max by (job_name, uid) (ndtrace_job_clock_bound_seconds) > 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of job {{ $labels.job_name }} are aligned only to {{ $value | humanizeDuration }}."
          action: "Findings within that are withheld. Check the network between the daemons."

  - name: ndtrace-daemons
    rules:
      - alert: NdtraceDaemonDown
        expr: up{job="ndtrace"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer, so its jobs are not watched."

      - alert: NdtraceCannotStore
        expr: ndtrace_state_free_bytes < 2^30 or ndtrace_unsaved_recordings > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The state folder at {{ $labels.instance }} has under 1 GiB free, or cannot be written."

      - alert: NdtraceReportFailed
        expr: increase(ndtrace_automatic_reports_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An automatic capture at {{ $labels.instance }} has no report. The daemon's log says why."

      - alert: NdtraceEventsLost
        expr: |
          ndtrace_history_writable == 0
            or increase(ndtrace_history_losses_total[15m]) > 0
            or sum without (result) (increase(ndtrace_event_commands_total{result="failed"}[15m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot keep its history or run its --on-event. The daemon's log says why."

      - alert: NdtraceMetricsOmitted
        expr: ndtrace_omitted_jobs + ndtrace_omitted_ranks > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has more jobs or ranks than it gives metrics for."
