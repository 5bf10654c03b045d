global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: latentgate
    dns_sd_configs:
      - names: [gateway, workers]
        type: A
        port: 9090
        refresh_interval: 10s
