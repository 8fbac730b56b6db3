# docs/kubernetes.md explains these choices.

# Build the Dockerfile, and put the image in a registry other than this Stowage, or on the nodes.
image:
  repository: localhost/stowage
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# With more than one, the chart adds HAProxy. Without config.s3, pushed images are stored only on
# replica 0.
replicas: 1

# Stowage's own settings, as in config.example. The chart sets listen, data_dir,
# limits.drain_timeout and the paths under tls and auth, and adds to tls.names.
config: {}
#  # Adds to the eight default registries, or changes one of them. `upstreams` replaces them all.
#  extra_upstreams:
#    registry.lan: {}
#    docker.io: {docker_config: /run/secrets/hub-login}
#    nvcr.io: {username: $oauthtoken, password_file: /run/secrets/ngc/key}
#  # Images that the cache fetches ahead of time, keeps, and updates when their tags move.
#  preload:
#    - nvcr.io/nvidia/cuda:12.6.3-base-ubuntu24.04
#    - {image: ubuntu:24.04, platforms: [linux/amd64, linux/arm64]}
#  # Keeps the images of running pods from eviction. The chart then lets Stowage list all pods.
#  kubernetes: {keep_pod_images: true}
#  # Lets the service accounts of the namespace ci push with their tokens. See docs/security.md.
#  auth:
#    anonymous: pull
#    oidc: [{name: cluster, issuer: kubernetes, audience: stowage}]
#    rules: [{issuer: cluster, claims: {sub: "system:serviceaccount:ci:*"}, allow: [push]}]
#  quotas: [{repositories: ["ci/*"], max_size: 50GiB}]
#  # Deletes old pushed images, but with keep_pod_images none that a pod uses. See docs/cleanup.md.
#  retention:
#    - {repositories: ["ci/*"], keep_tags: ["v*"], keep_last: 10, keep_used_within: 30d, untagged_after: 7d}
#  # Keeps pushed images in a bucket, so that any replica can be lost. See s3Secret below.
#  s3: {bucket: images, endpoint: "http://minio.lan:9000"}

# Makes kubelet pull the images of config.preload onto the nodes that match.
prepull:
  enabled: false
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  # Any image with a statically linked /bin/busybox.
  helperImage: docker.io/library/busybox:1.37-musl

# Secrets to mount, each at /run/secrets/NAME, for the logins and CA files of upstreams.
secrets: []

# A Secret with any of the keys HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
proxySecret: ""

# For config.s3, a Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
s3Secret: ""

# Instead of that, a service account that your cluster gives keys to. The chart makes one if it has
# annotations, such as eks.amazonaws.com/role-arn. `name` is for one that exists already.
serviceAccount:
  name: ""
  annotations: {}

# A Secret with the key htpasswd. Without logins, anyone pulls, and pushes and admin commands work
# only through `kubectl exec` and `kubectl port-forward`.
htpasswdSecret: ""

# A kubernetes.io/tls Secret to serve, in place of certificates from the chart's CA.
tlsSecret: ""

# A Secret of the files that deploy/make-keys writes. Without it the chart makes its own and finds
# them again at an upgrade, which `helm template` cannot: with Argo CD and the like, set this.
keysSecret: ""

# The host and port that nodes use; they have no cluster DNS. Default: service.clusterIP and
# its port. Set it for a NodePort, a load balancer, or a name in your site's DNS.
nodeAddress: ""

service:
  type: ClusterIP
  # A free address in the cluster's Service range, so that it is known in advance and never changes.
  clusterIP: ""
  # HTTP and TLS.
  port: 5000
  nodePort: null
  # A second port for TLS.
  tlsPort: 5443
  tlsNodePort: null
  annotations: {}

persistence:
  size: 200Gi # for each replica
  storageClass: null
  # The share of `size` that becomes max_size, unless config.max_size is given.
  fillPercent: 90

# The page cache counts against a memory limit, so a limit also caps how many layers are served
# from memory. There is none by default.
resources:
  requests: {cpu: 500m, memory: 1Gi}

# How long transfers may go on when a pod stops. Its grace period is 10 seconds more.
drainSeconds: 60

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {} # default: replicas prefer different nodes

haproxy:
  # false makes the replicas answer for each other as peers, behind the plain Service.
  enabled: true
  # A DaemonSet gives each node its own. A Deployment of `replicas` carries everyone's traffic.
  kind: DaemonSet
  replicas: 2
  image: docker.io/library/haproxy:3.2
  # Such as ["team/"]: pushes go only under these, and so default_upstream's names can be spread.
  # Empty: any name may be pushed, and all names without a host go to replica 0.
  pushedPrefixes: []
  clusterDomain: cluster.local
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

# Runs an agent on each node, which points the runtime at the cache, repairs its files, and
# restores them at an uninstall. It is root in the node's /etc and network, which neither the
# restricted nor the baseline pod security profile allows: give it a privileged namespace.
nodeConfig:
  enabled: false
  # Default: the release's. One that does not exist is created as privileged.
  namespace: ""
  runtime: containerd # or crio, docker, k3s, rke2
  # false makes nodes use plain HTTP.
  tls: true
  # What nodes trust, in PEM. Default: ca.crt of tlsSecret if that is set, else the CA of the keys.
  ca: ""
  # A Secret in that namespace with STOWAGE_USER and STOWAGE_PASSWORD, if pulls need a login.
  loginSecret: ""
  # Makes containerd 2.2.3 or later unpack several layers at once, from its next restart.
  parallelUnpack: false
  # Lets the agent restart a runtime that needs it, which makes it a privileged container.
  restart:
    enabled: false
    maxNodes: 1 # at a time
  # The agent's /readyz and /metrics, on each node's own address.
  port: 5091
  # More folders of the node that it may write, such as a config_path outside /etc.
  hostPaths: []
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

# Runs a Stowage on each node as that node's mirror, and they pass layers to each other. It turns
# on the agent, and shares nodeConfig's namespace, nodeSelector and tolerations. The replicas are
# their upstream; with `replicas: 0` they go to the registries themselves.
nodeCache:
  enabled: false
  # The most that the folder may hold. It is on the node's own disk, and outlives an uninstall.
  size: 20Gi
  path: /var/lib/stowage-node
  # On each node's own address, for its runtime and for the other nodes.
  port: 5090
  # Like keysSecret, but with keys of their own, and in nodeConfig's namespace.
  keysSecret: ""
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 50m, memory: 64Mi}

serviceMonitor:
  enabled: false
  labels: {}
  # More fields of the endpoint, such as basicAuth.
  endpoint:
    interval: 30s
