"""A Kubernetes cluster in network namespaces that have no route out. Needs root.

network   the addresses, the bridge between the nodes, and DNS
node      a node: containerd, kubelet and kube-proxy, which the script `boot` confines
cluster   the control plane, and what tests ask of it
images    the images that pods run, and the registries that serve them
release   the chart, installed
"""
