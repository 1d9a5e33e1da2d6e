global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: loopfuse
    static_configs:
      - targets: ["loopfuse-1:8787", "loopfuse-2:8787"]
