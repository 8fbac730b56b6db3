common_needs = [dependency('threads'), dependency('libcrypto', version: '>=3.0'), dependency('jansson')]

common = declare_dependency(
  include_directories: root,
  dependencies: common_needs,
  link_with: static_library('common',
    'base.c', 'budget.c', 'buf.c', 'clock.c', 'encoding.c', 'error.c', 'file.c', 'findings.c',
    'json_limits.c', 'log.c', 'meter.c', 'metrics.c', 'params.c', 'seal.c', 'table.c', 'text.c',
    'thread.c',
    'oci/digest.c', 'oci/image_walk.c', 'oci/manifest.c', 'oci/platform.c', 'oci/reference.c',
    'oci/attachment.c', 'oci/storage_folder.c',
    include_directories: root,
    dependencies: common_needs,
  ),
)
