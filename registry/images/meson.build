images = declare_dependency(
  dependencies: cache,
  link_with: static_library('images',
    'compose.c', 'image_list.c', 'workload.c', 'yaml_json.c',
    dependencies: cache,
  ),
)
