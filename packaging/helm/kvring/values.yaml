# docs/kubernetes.md explains these with examples.
# A size is written like 512Mi, 30Gi, 30GiB or 2TB, and a time like 90s, 12h or 7d.

image:
  repository: kvring # build it with `make image`, and push it to your registry
  tag: "" # empty takes the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

# The sidecar must see every GPU of its node, and claims none.
gpu:
  # runtimeClass: through NVIDIA's container runtime.
  # nri: through NVIDIA's NRI plugin, where there is no such runtime class.
  # none: no GPU. The sidecar then runs on every node that sidecar.nodeSelector allows.
  access: runtimeClass
  runtimeClassName: nvidia # empty where NVIDIA's runtime is the nodes' default
  visibleDevices: all # NVIDIA_VISIBLE_DEVICES, for runtimeClass
  cdiDevices: management.nvidia.com/gpu=all # for nri
  nodeLabel: nvidia.com/gpu.present # "true" on the nodes that get a sidecar; empty for any node

pool:
  size: 30Gi
  overhead: 4Gi # for bookkeeping and the GPU driver; the pod's memory is size plus overhead

ssd:
  folders: [] # one on each of the node's disks, such as /mnt/nvme0/kvring
  size: "" # over all of them

# On each node. They are given to user 10001, and outlive the pod and the release.
hostFolders:
  socket: /run/kvring # the default tenant's; engines mount it
  tenants: /run/kvring-tenants # has a folder for each other tenant
  pool: /dev/shm/kvring # on tmpfs
  state: /var/lib/kvring # on a disk, for the erasure log

# Each has its own socket and namespaces. All four limits are optional, and `default` takes no `ram`.
#   search: {ram: 8Gi, ssd: 200Gi, ttl: 12h, keep: 1Gi}
tenants: {}

# Further options of kvringd, without the dashes, such as {eviction: lru, ttl: 7d}.
settings:
  log-format: json

directory:
  type: kvring-meta # or valkey, or none for nodes that share nothing
  meta:
    maxEntries: 30000000 # each is one block on one node, and takes under 100 bytes
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 4Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""
    podLabels: {}
    podAnnotations: {}
  valkey:
    url: "" # with no password in it, such as rediss://kv@valkey.cache.svc
    passwordSecret: ""
    passwordKey: password
    caSecret: "" # has ca.crt; empty trusts the public authorities
    clientSecret: "" # has tls.crt and tls.key, for a server that asks for a certificate

peers:
  port: 7101 # on the node's address
  hostNetwork: false # RDMA needs it
  encryption: preferred # or required, or "off" in quotes

# What sidecars and kvring-meta prove to each other, and encrypt with.
secret:
  existingSecret: "" # empty makes a random one, which later upgrades and rollbacks keep
  key: secret # in the existing Secret

# Certificates between the pods, in addition to the secret.
tls:
  existingSecret: "" # has tls.crt, tls.key and ca.crt
  issuerRef: {} # or have cert-manager make it: {name: my-ca, kind: ClusterIssuer}
  name: "" # a name that each certificate must have; with issuerRef there is a default

# Before a sidecar stops, it writes what only RAM holds to the SSD, and serves meanwhile.
drain:
  enabled: true
  # On a node with one of these taints it hands its blocks to the other nodes.
  # To see them it may read Node objects. An empty list gives it no access to Kubernetes.
  retireTaints: [kvring/retire, ToBeDeletedByClusterAutoscaler, karpenter.sh/disrupted]
  limit: "" # the most to hand over
  gracePeriodSeconds: 600 # for the drain and the stop together

monitoring:
  podMonitor:
    enabled: false # without it, the pods have prometheus.io annotations
    interval: 30s
    labels: {}
  rules:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

sidecar:
  httpPort: 7102
  maxUnavailable: 1 # nodes that are upgraded at once; a number or a percentage
  minReadySeconds: 10 # the pause before the next node
  seccompProfile: "" # for io_uring: the name of packaging/seccomp.json in the kubelet's folder
  resources:
    requests: {cpu: "2"}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraVolumes: []
  extraVolumeMounts: []
