apiVersion: v2
name: stowage
description: OCI pull-through cache and local registry for a cluster's nodes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
keywords: [registry, cache, mirror, oci]
