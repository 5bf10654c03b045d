# See docs/deploy.md. There is no default key or password: put both in .env.
name: latentgate

x-redis: &redis
  LATENTGATE_REDIS_URL: redis://redis
  LATENTGATE_REDIS_PASSWORD: &password ${REDIS_PASSWORD:?put it in .env, as docs/deploy.md shows}

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-node: &node
  <<: *confined
  read_only: true
  tmpfs: ["/tmp:exec"]
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *node
  build:
    context: .
    target: worker-cpu
    args: [TORCH_INDEX]
  volumes: [models:/cache/models, kernels:/cache/kernels]
  networks:
    default: {aliases: [workers]} # Prometheus finds every replica by this name
  environment:
    <<: *redis
    HF_TOKEN:

x-gpu-worker: &gpu-worker
  <<: *worker
  profiles: [gpu]
  build:
    context: .
    target: worker-cuda
    args: ["TORCH_INDEX=${GPU_TORCH_INDEX:-}"]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  gateway:
    <<: *node
    build: {context: ., target: gateway}
    command:
      - gateway
      - &text --model=${TEXT_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - &image --model=${IMAGE_MODEL:-demo}
    environment:
      <<: *redis
      LATENTGATE_API_KEY: ${LATENTGATE_API_KEY:?put it in .env, as docs/deploy.md shows}
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    stop_grace_period: 5m # for open streams to finish

  redis:
    <<: *confined
    image: redis:7.4-alpine
    user: redis
    command: [
      redis-server, --requirepass, *password, --appendonly, "yes",
      --maxmemory, "${REDIS_MAX_MEMORY:-1gb}", --maxmemory-policy, noeviction,
    ]
    environment:
      REDISCLI_AUTH: *password
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 1m
    volumes: [redis:/data]

  text:
    <<: *worker
    command: [worker, *text]

  image:
    <<: *worker
    command: [worker, *image]

  text-gpu:
    <<: *gpu-worker
    # Both fit a 24 GB card. Left to itself, the KV cache would take the memory that the image model needs.
    command: [worker, "--model=${GPU_TEXT_MODEL:-Qwen/Qwen3-4B}", "--kv-cache-mb=${GPU_KV_CACHE_MB:-2048}"]

  image-gpu:
    <<: *gpu-worker
    command: [worker, "--model=${GPU_IMAGE_MODEL:-stabilityai/stable-diffusion-xl-base-1.0}"]

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment: # anyone on this machine may look, and there is no account to break into
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/compose/grafana.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./deploy/chart/files/dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  models:
  kernels:
  redis:
  prometheus:
