derive_needs = [pull, libarchive, dependency('libzstd'), dependency('zlib')]

derive = declare_dependency(
  dependencies: derive_needs,
  link_with: static_library('derive',
    'convert.c', 'convert_bucket.c', 'convert_image.c', 'convert_queue.c', 'layer_reader.c',
    'recompress.c', 'rewrite.c', 'split_config.c', 'split_plan.c', 'tar_scan.c', 'variant.c',
    'zstd_writer.c',
    dependencies: derive_needs,
  ),
)
