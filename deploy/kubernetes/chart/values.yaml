# Made from deploy/kubernetes/Dockerfile.
image: ndtrace:0.1.0
imagePullSecrets: []

# The secret with the files of `make-certificates.sh certificates node`.
certificatesSecret: ndtrace-certificates
# Whether whoever may exec into one of the pods sees every job.
peerAdmins: true
# Further flags of ndtraced.
extraArgs: []

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""
# "nvidia" where that is not the default runtime. Without it the GPUs' counters cannot be read.
runtimeClassName: ""
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {cpu: "4", memory: 8Gi}

networkPolicy:
  enabled: true
  # Metrics show every job's name and pace, so only this namespace may read them.
  metricsNamespace: monitoring
