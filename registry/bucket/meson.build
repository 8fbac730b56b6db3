bucket_needs = [origin, storage]

bucket = declare_dependency(
  dependencies: bucket_needs,
  link_with: static_library('bucket',
    'blobs.c', 'bucket.c', 'collect.c', 'delete.c', 'layout.c', 'lists.c', 'manifests.c',
    'multipart.c', 'notices.c', 'origin.c', 'parallel.c', 'parts.c', 'probe.c', 'referrers.c',
    'sizes.c', 'upload.c', 'marks.c', 'tag_history.c', 'uses.c', 'variants.c',
    dependencies: bucket_needs,
  ),
)
