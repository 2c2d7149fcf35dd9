# docs/kubernetes.md is the guide to these.

# cuda or cpu.
backend: cuda
replicas: 2

image:
  # No image is published: build the Dockerfile and push it to your own registry.
  repository: quantd
  # By default the chart's appVersion, with -cpu added for the CPU backend.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  resource: nvidia.com/gpu
  count: 1
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# The cores to request, and the CPU backend's threads.
cpu: 4

# In MiB. The pod's memory request and limit are the sum of those that lie on the host.
memory:
  pool: 256
  buffers: 2048
  reorder: 1024
  # What operations and weights may hold: on each GPU, where 0 is 90% of it, or on the CPU backend.
  gpuDevice: 0
  cpuDevice: 4096
  # The share of that for resident weights; 0 is three quarters. A fleet adds up the replicas' shares.
  weights: 0
  # For the program itself, its threads and the CUDA runtime.
  overhead: 1536

# Use "[::]" in a cluster that has only IPv6.
listenHost: 0.0.0.0
ports:
  grpc: 50051
  metrics: 9464

maxConnectionAge: 5m
shutdownDelaySeconds: 10
drainTimeoutSeconds: 20
logLevel: info
extraArgs: []

tls:
  # A Secret with tls.crt and tls.key, as cert-manager writes them.
  secretName: ""
  # A Secret whose ca.crt must have signed each client's certificate.
  clientCaSecretName: ""

auth:
  # A Secret whose key "tokens" has one on each line; or tokens from which the chart makes one.
  secretName: ""
  tokens: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  # Needs deploy/prometheus-adapter.yaml, or another source of this metric.
  enabled: false
  metric: quantd_queue_seconds
  # The mean time that an operation waits, as a quantity of seconds.
  target: 20m
  minReplicas: 2
  maxReplicas: 8

networkPolicy:
  enabled: true
  # Who may reach gRPC, and who the metrics.
  clients:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # The first two need the Prometheus Operator. The third is a ConfigMap for Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}

nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
