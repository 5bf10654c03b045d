image:
  # Required. The images are REPOSITORY-gateway, REPOSITORY-worker-cpu and REPOSITORY-worker-cuda.
  repository: ""
  tag: "" # by default, the chart's appVersion
  pullSecrets: [] # names

secrets:
  # A Secret with `api-keys` (comma-separated), `redis-password` and, for gated models, `hf-token`.
  existing: ""
  # Or the chart makes that Secret from these.
  apiKeys: []
  redisPassword: ""
  hfToken: ""

gateway:
  replicas: 2
  args: [] # further flags of `latentgate gateway`
  drainSeconds: 300 # for open streams to finish
  resources:
    limits: {memory: 1Gi}
  defaultRequests: {cpu: 250m, memory: 256Mi} # where `resources` has none; lowered to its limits
  env: [] # these five are as in a pod's spec
  envFrom: []
  runtimeClassName: ""
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []

# One pool of workers for each entry. An entry may override anything under `pool`.
models:
  - name: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    servedModelName: "" # what clients call it, if not `model`
  - name: image
    model: demo
    autoscaling: {jobsPerWorker: 4}

pool:
  replicas: 1 # without KEDA
  gpus: 0 # for each worker. Above 0 the CUDA image runs, and above 1 with --tensor-parallel.
  sharedMemory: 8Gi # the most that /dev/shm may hold, with several GPUs
  args: [] # further flags of `latentgate worker`
  resources: {} # a worker runs one thread for each CPU of its limit or, with none, of its request
  defaultRequests: {cpu: 2, memory: 4Gi}
  startupSeconds: 1800 # to download and load the model
  cacheClaim: "" # a PersistentVolumeClaim for models and kernels; without one, each pod downloads
  env: [] # these five are as in a pod's spec
  envFrom: []
  runtimeClassName: "" # `nvidia` on k3s and Talos
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  autoscaling: # with KEDA
    min: 0
    max: 4
    jobsPerWorker: 32 # waiting plus running
    idleSeconds: 600 # before the last worker goes

keda:
  enabled: false
  namespace: keda # let through to Redis

redis:
  # With a host, that Redis is used and none is deployed. It needs `noeviction`, and no Cluster.
  external: {host: "", port: 6379, database: 0, username: "", tls: false}
  image: redis:7.4-alpine
  maxMemory: 1gb # beyond it, new jobs get a 503
  storage: 8Gi
  storageClass: ""
  resources:
    limits: {memory: 2Gi} # rewriting the append-only file can double its use
  defaultRequests: {cpu: 250m, memory: 512Mi}

httpRoute: # for the Gateway API
  enabled: false
  parentRefs: [] # required: [{name: GATEWAY, namespace: ITS_NAMESPACE}]
  hostnames: []
  timeout: 0s # none, since Envoy's usual 15 s would cut streams; "" leaves it to the Gateway
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: # other controllers need their own for long, unbuffered responses
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m

monitoring:
  enabled: false # a ServiceMonitor, a PrometheusRule and a ConfigMap for Grafana's sidecar
  namespace: monitoring # let through to the metrics ports
  labels: {} # that your Prometheus selects by

networkPolicy:
  enabled: true
  clients: [] # NetworkPolicyPeers that may call the API; by default, anyone with a key
