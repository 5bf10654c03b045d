# A production release: GPUs, scaling to zero, an HTTPRoute and monitoring. Change the names to yours.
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

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example]

monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
