storage_needs = [common, dependency('lmdb'), dependency('zlib')]

storage = declare_dependency(
  dependencies: storage_needs,
  link_with: static_library('storage',
    'blob.c', 'change.c', 'collect.c', 'draft.c', 'index.c', 'index_check.c', 'inventory.c',
    'links.c', 'pins.c', 'probe.c', 'recent.c', 'recover.c', 'repository.c', 'scrub.c', 'space.c',
    'store.c', 'variants.c',
    dependencies: storage_needs,
  ),
)
