derive_needs = [pull, dependency('libzstd'), dependency('zlib')]

derive = declare_dependency(
  dependencies: derive_needs,
  link_with: static_library('derive',
    'convert.c', 'convert_queue.c', 'recompress.c', 'rewrite.c', 'variant.c',
    dependencies: derive_needs,
  ),
)
