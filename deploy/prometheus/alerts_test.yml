# A sample a minute. An entry without exp_alerts expects none.
rule_files:
  - alerts.yml

tests:
  - name: A stall seen by two hosts is one alert, which ends with it
    interval: 1m
    input_series:
      - series: 'ndtrace_job_stalled_seconds{instance="a",job_name="train",uid="7"}'
        values: 0 0 60 120 180 0
      - series: 'ndtrace_job_stalled_seconds{instance="b",job_name="train",uid="7"}'
        values: 0 0 59 119 179 0
      - series: 'ndtrace_job_stalled_seconds{instance="a",job_name="healthy",uid="7"}'
        values: 0x5
    alert_rule_test:
      - {eval_time: 2m, alertname: NdtraceJobStalled}
      - {eval_time: 5m, alertname: NdtraceJobStalled}
      - eval_time: 3m
        alertname: NdtraceJobStalled
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: critical}
            exp_annotations:
              summary: Job train has been stalled for 2m 0s.
              action: "`ndtrace-cli hang` names the ranks that the others wait for."

  - name: A stall and a straggler name their culprits once
    interval: 1m
    input_series:
      - series: 'ndtrace_job_stalled_seconds{instance="a",job_name="train",uid="7"}'
        values: 60+60x6
      - series: 'ndtrace_job_culprit{instance="a",job_name="train",uid="7",kind="stall",rank="2",host="gpu1"}'
        values: 1x6
      - series: 'ndtrace_job_culprit{instance="b",job_name="train",uid="7",kind="stall",rank="2",host="gpu1"}'
        values: 1x6
      - series: 'ndtrace_job_culprit{instance="a",job_name="train",uid="7",kind="straggler",rank="5",host="gpu2"}'
        values: 1x6
    alert_rule_test:
      - eval_time: 1m
        alertname: NdtraceJobStalled
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", rank: "2", host: gpu1, severity: critical}
            exp_annotations:
              summary: Job train has been stalled for 2m 0s. The culprit is rank 2 on gpu1.
              action: "`ndtrace-cli hang` names the ranks that the others wait for."
      - eval_time: 5m
        alertname: NdtraceStraggler
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", rank: "5", host: gpu2, severity: warning}
            exp_annotations:
              summary: Job train is inferred to wait for rank 5 on gpu2.
              action: "`ndtrace-cli start --steps 10`, and then `fetch`, tells why."

  - name: A command that fails is an alert
    interval: 1m
    input_series:
      - series: 'ndtrace_event_commands_total{instance="a",result="failed"}'
        values: 0 0 1 1 1
      - series: 'ndtrace_event_commands_total{instance="b",result="succeeded"}'
        values: 0 0 1 1 1
    alert_rule_test:
      - eval_time: 4m
        alertname: NdtraceEventsLost
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a cannot keep its history or run its --on-event. The daemon's log says why.

  - name: A moment's silence is no alert
    interval: 1m
    input_series:
      - series: 'ndtrace_job_silent_processes{instance="a",job_name="train",uid="7"}'
        values: 0 1 0 1 1
      - series: 'ndtrace_job_silent_processes{instance="b",job_name="train",uid="7"}'
        values: 0 0 0 1 1
    alert_rule_test:
      - {eval_time: 1m, alertname: NdtraceProcessesSilent}
      - {eval_time: 2m, alertname: NdtraceProcessesSilent}
      - eval_time: 4m
        alertname: NdtraceProcessesSilent
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: critical}
            exp_annotations:
              summary: Job train goes on with 2 of its processes dead or unresponsive.
              action: "`ndtrace-cli status` names them."

  - name: A lasting slowdown is an alert, and a checkpoint is none
    interval: 1m
    input_series:
      - series: 'ndtrace_job_step_seconds{instance="a",job_name="train",uid="7"}'
        values: 2x40 30 9 4 2x25 3x30
      - series: 'ndtrace_job_step_seconds{instance="a",job_name="healthy",uid="7"}'
        values: 2x100
    alert_rule_test:
      - {eval_time: 5m, alertname: NdtraceJobSlowed}
      - {eval_time: 43m, alertname: NdtraceJobSlowed}
      - {eval_time: 50m, alertname: NdtraceJobSlowed}
      - {eval_time: 72m, alertname: NdtraceJobSlowed}
      - eval_time: 85m
        alertname: NdtraceJobSlowed
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: warning}
            exp_annotations:
              summary: The steps of job train take 50% longer than before.
              action: "`ndtrace-cli start --steps 10`, and then `fetch`, tells why."

  - name: An automatic capture is announced once
    interval: 1m
    input_series:
      - series: 'ndtrace_job_automatic_captures_total{instance="a",job_name="train",uid="7"}'
        values: 0x4 1x30
      - series: 'ndtrace_job_automatic_captures_total{instance="b",job_name="train",uid="7"}'
        values: 0x4 1x30
    alert_rule_test:
      - {eval_time: 4m, alertname: NdtraceJobCaptured}
      - {eval_time: 25m, alertname: NdtraceJobCaptured}
      - eval_time: 6m
        alertname: NdtraceJobCaptured
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: info}
            exp_annotations:
              summary: Job train slowed, and was recorded automatically.
              action: "`ndtrace-cli status` has the verdict."

  - name: Operations are lost
    interval: 1m
    input_series:
      - series: 'ndtrace_rank_lost_operations_total{instance="a",job_name="train",uid="7",rank="0"}'
        values: 5x4 9x20
    alert_rule_test:
      - {eval_time: 4m, alertname: NdtraceRecordsLost}
      - {eval_time: 20m, alertname: NdtraceRecordsLost}
      - eval_time: 6m
        alertname: NdtraceRecordsLost
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: warning}
            exp_annotations:
              summary: ndtrace is losing records of job train.
              action: "A report counts the losses by cause."

  - name: Records are lost, and a new recording begins at none
    interval: 1m
    input_series:
      - series: 'ndtrace_rank_lost_records{instance="a",job_name="train",uid="7",rank="0"}'
        values: 0x4 9x14 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: NdtraceRecordsLost}
      - {eval_time: 22m, alertname: NdtraceRecordsLost}
      - eval_time: 6m
        alertname: NdtraceRecordsLost
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: warning}
            exp_annotations:
              summary: ndtrace is losing records of job train.
              action: "A report counts the losses by cause."

  - name: Clocks stay uncertain
    interval: 1m
    input_series:
      - series: 'ndtrace_job_clock_bound_seconds{instance="a",job_name="train",uid="7"}'
        values: 0.00002x5 0.004x10
    alert_rule_test:
      - {eval_time: 5m, alertname: NdtraceClockUncertain}
      - {eval_time: 8m, alertname: NdtraceClockUncertain}
      - eval_time: 12m
        alertname: NdtraceClockUncertain
        exp_alerts:
          - exp_labels: {job_name: train, uid: "7", severity: warning}
            exp_annotations:
              summary: The clocks of job train are aligned only to 4ms.
              action: "Findings within that are withheld. Check the network between the daemons."

  - name: A daemon is down
    interval: 1m
    input_series:
      - series: 'up{instance="a",job="ndtrace"}'
        values: 1 0 1 0x10
      - series: 'up{instance="b",job="other"}'
        values: 0x13
    alert_rule_test:
      - {eval_time: 6m, alertname: NdtraceDaemonDown}
      - eval_time: 9m
        alertname: NdtraceDaemonDown
        exp_alerts:
          - exp_labels: {instance: a, job: ndtrace, severity: warning}
            exp_annotations:
              summary: The daemon at a does not answer, so its jobs are not watched.

  - name: The disk fills, and then refuses
    interval: 1m
    input_series:
      - series: 'ndtrace_state_free_bytes{instance="a"}'
        values: 9000000000x9 1000x10
      - series: 'ndtrace_unsaved_recordings{instance="a"}'
        values: 0x12 1x7
    alert_rule_test:
      - {eval_time: 9m, alertname: NdtraceCannotStore}
      - eval_time: 19m
        alertname: NdtraceCannotStore
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The state folder at a has under 1 GiB free, or cannot be written.

  - name: A report fails
    interval: 1m
    input_series:
      - series: 'ndtrace_automatic_reports_total{instance="a",result="kept"}'
        values: 0+1x9
      - series: 'ndtrace_automatic_reports_total{instance="a",result="failed"}'
        values: 0x4 1x4
    alert_rule_test:
      - {eval_time: 4m, alertname: NdtraceReportFailed}
      - eval_time: 6m
        alertname: NdtraceReportFailed
        exp_alerts:
          - exp_labels: {instance: a, result: failed, severity: warning}
            exp_annotations:
              summary: An automatic capture at a has no report. The daemon's log says why.

  - name: Ranks are omitted
    interval: 1m
    input_series:
      - series: 'ndtrace_omitted_jobs{instance="a"}'
        values: 0x20
      - series: 'ndtrace_omitted_ranks{instance="a"}'
        values: 0x9 3x10
    alert_rule_test:
      - {eval_time: 9m, alertname: NdtraceMetricsOmitted}
      - eval_time: 16m
        alertname: NdtraceMetricsOmitted
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations:
              summary: a has more jobs or ranks than it gives metrics for.
