# Build deploy/Dockerfile and push it where your cluster can pull it.
image:
  repository: covidnets
  tag: latest
imagePullSecrets: []

# Used while autoscaling is off.
replicas: 2

# For a GPU, add `nvidia.com/gpu: 1` to the limits. The server divides the CPU limit between its steps.
resources:
  requests:
    cpu: 2
    memory: 2Gi
  limits:
    cpu: 2
    memory: 4Gi
sharedMemory: 1Gi

# By default an upgrade starts a new pod before it stops an old one. With a GPU it stops one first,
# since a pod without a free GPU stays Pending. With one to spare: {maxSurge: 1, maxUnavailable: 0}.
rollingUpdate: {}

# A PersistentVolumeClaim that holds checkpoints to serve instead of the shipped ones.
checkpoints:
  claim: ""
  path: "."

# A kubernetes.io/tls secret. With `mutual`, its ca.crt says which clients to admit.
tls:
  secret: ""
  mutual: false

# Needs the custom metric in deploy/monitoring/prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean time that a request waits for a network, in seconds.
  queueSeconds: 500m

nodeSelector: {}
tolerations: []
