push_needs = [pull]

push = declare_dependency(
  dependencies: push_needs,
  link_with: static_library('push',
    'ledger.c', 'manifest.c', 'quota.c', 'upload.c',
    dependencies: push_needs,
  ),
)
