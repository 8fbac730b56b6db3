node_needs = [upstream, dependency('yaml-0.1')]

node = declare_dependency(
  dependencies: node_needs,
  link_with: static_library('node',
    'block.c', 'buildkit.c', 'containerd.c', 'containerd_config.c', 'containers.c', 'docker.c',
    'k3s.c', 'root.c', 'runtime.c', 'setup.c', 'toml.c', 'trust.c', 'yaml_edit.c',
    dependencies: node_needs,
  ),
)
