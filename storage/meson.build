storage_needs = [common, dependency('lmdb'), dependency('zlib')]

storage = declare_dependency(
  dependencies: storage_needs,
  link_with: static_library('storage',
    'answers.c', 'blob.c', 'blob_writer.c', 'change.c', 'deferred.c', 'evict.c', 'folder.c', 'gc.c',
    'graph.c', 'guard.c', 'holds.c', 'index.c', 'index_check.c', 'inventory.c', 'keys.c', 'links.c',
    'manifest_cache.c', 'migrate.c', 'pins.c', 'probe.c', 'recover.c', 'repository.c', 'partial_files.c',
    'scrub.c', 'space.c', 'store.c', 'txn.c', 'last_use.c', 'variants.c',
    dependencies: storage_needs,
  ),
)
