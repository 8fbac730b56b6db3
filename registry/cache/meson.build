cache_needs = [storage, upstream, dependency('libzstd'), dependency('zlib')]

subdir('download')

cache = declare_dependency(
  dependencies: cache_needs,
  link_with: static_library('cache',
    download_sources,
    'cache.c', 'errand.c', 'route.c',
    'diagnosis.c', 'flight.c', 'kept.c', 'lists.c', 'manifest_fetch.c', 'manifests.c',
    'grants.c', 'passthrough.c', 'referrers.c',
    'push.c', 'upload.c',
    'backlog.c', 'convert.c', 'recompress.c', 'rewrite.c', 'variant.c',
    'attachments.c', 'audit.c', 'image_fetch.c', 'listing.c', 'pins.c',
    'removal.c', 'survey.c', 'warming.c',
    dependencies: cache_needs,
  ),
)
