# A production release: GPUs, scaling to zero, an Ingress and monitoring. Change the names to yours.
image:
  repository: registry.example/latentgate

secrets:
  existing: latentgate

gateway:
  args: [--truncate-prompt]

models:
  - name: text
    model: Qwen/Qwen3-4B
    gpus: 1
    args: [--context-length=16384]
    resources:
      requests: {cpu: 4, memory: 24Gi}
    autoscaling: {min: 1, max: 8, jobsPerWorker: 128}
  - name: image
    model: black-forest-labs/FLUX.2-klein-4B
    gpus: 1
    cacheClaim: model-cache
    resources:
      requests: {cpu: 4, memory: 32Gi}
    autoscaling: {jobsPerWorker: 4}
  - name: demo
    model: demo
    resources:
      limits: {cpu: 2}

keda:
  enabled: true

ingress:
  enabled: true
  host: llm.example
  className: nginx
  tlsSecret: llm-tls

monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
