# docs/deployment.md explains these choices.

# Build the Dockerfile, and put the image in a registry other than this Stowage, or on the nodes.
image:
  repository: localhost/stowage
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one brings HAProxy. Pushed images live on replica 0 alone.
replicas: 1

# Stowage's own settings, as in config.example. The chart sets listen, data_dir,
# limits.drain_timeout and the paths under tls and auth, and adds to tls.names.
config: {}
#  upstreams:
#    quay.io: {}
#    docker.io: {docker_config: /run/secrets/hub-login}
#    nvcr.io: {username: $oauthtoken, password_file: /run/secrets/ngc/key}

# Secrets to mount, each at /run/secrets/NAME, for the logins and CA files of upstreams.
secrets: []

# A Secret with any of the keys HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
proxySecret: ""

# A Secret with the key htpasswd. Without users, anyone pulls, and pushes and admin commands work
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
  # A free address in the cluster's Service range, so that it is known beforehand and for good.
  clusterIP: ""
  port: 5000
  nodePort: null
  # One Stowage takes HTTP and TLS on `port`. HAProxy takes TLS here.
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

# Runs `stowage node-config` on each node. It writes the node's files as root, which neither the
# restricted nor the baseline pod security profile allows: give it a privileged namespace.
nodeConfig:
  enabled: false
  namespace: "" # the release's
  runtime: containerd # or crio, docker, k3s, rke2
  # false has nodes use plain HTTP.
  tls: true
  # What nodes trust, in PEM. Default: ca.crt of tlsSecret if that is set, else the CA of the keys.
  ca: ""
  # A Secret in that namespace with STOWAGE_USER and STOWAGE_PASSWORD, if pulls need a login.
  loginSecret: ""
  pauseImage: registry.k8s.io/pause:3.10
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

serviceMonitor:
  enabled: false
  labels: {}
  # More fields of the endpoint, such as basicAuth.
  endpoint:
    interval: 30s
