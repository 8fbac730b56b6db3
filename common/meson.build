common_needs = [dependency('threads'), dependency('libcrypto', version: '>=3.0'), dependency('jansson')]

common = declare_dependency(
  include_directories: root,
  dependencies: common_needs,
  link_with: static_library('common',
    'base.c', 'budget.c', 'buf.c', 'json_limits.c', 'clock.c', 'digest.c', 'encoding.c', 'error.c', 'file.c', 'log.c',
    'manifest.c', 'metrics.c', 'platform.c', 'reference.c', 'table.c', 'text.c', 'thread.c',
    include_directories: root,
    dependencies: common_needs,
  ),
)
