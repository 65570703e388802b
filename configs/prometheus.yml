# prometheus --config.file=configs/prometheus.yml
scrape_configs:
  - job_name: minivllm
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:3000"]
    # The server's api_key, in a file beside this one. Remove these lines if it has none.
    authorization:
      credentials_file: minivllm-api-key
