node_needs = [config, dependency('yaml-0.1')]

node = declare_dependency(
  dependencies: node_needs,
  link_with: static_library('node',
    'block.c', 'buildkit.c', 'containerd.c', 'containerd_config.c', 'containerd_edit.c',
    'containerd_probe.c', 'containerd_unpack.c', 'containers.c', 'daemon_socket.c', 'docker.c',
    'hosts_file.c', 'k3s.c', 'kubernetes.c', 'restart.c', 'root.c', 'runtime.c', 'setup.c',
    'toml.c', 'trust.c', 'yaml_edit.c',
    dependencies: node_needs,
  ),
)
