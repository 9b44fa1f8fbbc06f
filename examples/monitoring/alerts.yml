# Alert rules for the metrics of `commtrace watch --listen`. Name this file under rule_files in prometheus.yml.
groups:
  - name: commtrace
    rules:
      - alert: CommtraceJobHung
        expr: commtrace_watch_hung == 1
        labels:
          severity: critical
        annotations:
          summary: "World {{ $labels.world }} hangs or has crashed"
          description: "commtrace_watch_culprit has the ranks and hosts, and `commtrace check FOLDER` the line."

      # A launcher may restart a job between two scrapes, and the rule above then never sees the hang.
      - alert: CommtraceJobKeepsFailing
        expr: increase(commtrace_watch_hangs_total[1h]) > 2.5
        labels:
          severity: critical
        annotations:
          summary: "The job has hung or crashed three times or more in an hour"
          description: "Look for a host that is blamed each time."

      - alert: CommtraceJobRunsWithAnError
        expr: increase(commtrace_watch_errors_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "The ranks disagree, and the job runs on with wrong numbers"
          description: "`commtrace check FOLDER` names the rank and the line."

      - alert: CommtraceJobSlow
        expr: commtrace_watch_slow == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "World {{ $labels.world }} has been slow for five minutes"
          description: "The watcher's slowdown event has the cause."

      - alert: CommtraceLongWait
        expr: commtrace_watch_wait_seconds > 300 unless commtrace_watch_hung == 1
        labels:
          severity: warning
        annotations:
          summary: "Ranks of world {{ $labels.world }} have waited for over five minutes"
          description: "That is no hang yet. It may be a checkpoint or an evaluation."

      - alert: CommtraceJobSilent
        expr: sum without (state) (commtrace_watch_state{state=~"silent|lost"}) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "No heartbeat of world {{ $labels.world }} arrives"
          description: "The job was killed as a whole, or its writes do not reach the folder."

      - alert: CommtraceFolderStalled
        expr: commtrace_watch_poll_age_seconds > 60
        labels:
          severity: warning
        annotations:
          summary: "The watcher's folder has not answered for a minute"
          description: "The other metrics of this watcher are as old as that."

      - alert: CommtraceWatcherDown
        expr: up{job="commtrace"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The watcher at {{ $labels.instance }} does not answer"
          description: "The job is unharmed, and nobody will notice if it hangs."
