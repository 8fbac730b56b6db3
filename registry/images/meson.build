images = declare_dependency(
  dependencies: cache,
  link_with: static_library('images',
    'compose.c', 'image_list.c', 'workload.c', 'yaml_json.c',
    'completion.c', 'keeper.c', 'kubernetes.c', 'pods.c', 'preload.c',
    dependencies: cache,
  ),
)
