cache_needs = [storage, upstream, dependency('libzstd'), dependency('zlib')]

cache = declare_dependency(
  dependencies: cache_needs,
  link_with: static_library('cache',
    'diagnosis.c',
    'cache.c', 'download.c', 'errand.c', 'lists.c', 'manifests.c', 'passthrough.c', 'plan.c',
    'push.c', 'reader.c', 'route.c', 'source.c', 'transfer.c', 'upload.c', 'worker.c',
    'backlog.c', 'convert.c', 'recompress.c', 'rewrite.c', 'variant.c',
    'audit.c', 'listing.c', 'removal.c', 'survey.c', 'warming.c',
    dependencies: cache_needs,
  ),
)
