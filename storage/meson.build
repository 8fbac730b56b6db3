storage_needs = [common, dependency('lmdb'), dependency('zlib')]

# The layers, lowest first. A file calls only files that come before it.
storage_sources = [
  # Paths and accounting
  'paths.c', 'accounting.c', 'evicted.c', 'partial_files.c', 'manifest_cache.c',
  # The index
  'guard.c', 'keys.c', 'index.c', 'txn.c', 'index_check.c', 'graph.c', 'folder.c',
  # Links and changes
  'holds.c', 'links.c', 'change.c', 'delete.c', 'last_use.c', 'history.c', 'savings.c',
  # Eviction, garbage collection and space
  'evict.c', 'quarantine.c', 'gc.c', 'space.c', 'deferred.c',
  # Readers and writers of blobs
  'blob.c', 'blob_writer.c', 'resume.c', 'adopt.c',
  # Repositories
  'repository.c', 'pins.c', 'variants.c', 'answers.c', 'inventory.c', 'scan.c', 'purge.c',
  'pushed_sizes.c',
  # Opening, checking and closing the store
  'migrate.c', 'recover.c', 'scrub.c', 'probe.c', 'store.c',
]

storage = declare_dependency(
  dependencies: storage_needs,
  link_with: static_library('storage', storage_sources, dependencies: storage_needs),
)
