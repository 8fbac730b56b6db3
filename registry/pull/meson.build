pull_needs = [bucket]

pull = declare_dependency(
  dependencies: pull_needs,
  link_with: static_library('pull',
    'blob_reader.c', 'cache.c', 'grants.c', 'imported.c', 'lists.c', 'manifest_fetch.c', 'manifest_notes.c',
    'manifest_store.c',
    'manifests.c', 'metadata_fetch.c', 'passthrough.c', 'referrers.c', 'route.c',
    'immutable.c', 'pins.c', 'bucket_cache.c', 'pushed.c',
    'download/client.c', 'download/download.c', 'download/fetch.c', 'download/plan.c',
    'download/queue.c', 'download/router.c', 'download/status.c', 'download/window.c',
    'download/writer.c',
    'peers/blobs.c', 'peers/grants.c', 'peers/manifests.c', 'peers/pushed.c', 'peers/referrers.c',
    dependencies: pull_needs,
  ),
)
