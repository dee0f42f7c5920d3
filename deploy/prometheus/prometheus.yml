# Scrapes the daemon of the host that Prometheus runs on. For a cluster, start each daemon with --metrics-listen
# and list them all.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ndtrace
    static_configs:
      - targets: ["127.0.0.1:9437"]
