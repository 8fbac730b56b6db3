config_needs = [client, dependency('yaml-0.1')]

config = declare_dependency(
  dependencies: config_needs,
  link_with: static_library('config',
    'client_cas.c', 'logins.c',
    'config.c', 'overrides.c', 'paths.c', 'reader.c', 's3.c', 'schema.c', 'sections.c',
    'suggest.c', 'syntax.c', 'tree.c', 'values.c',
    dependencies: config_needs,
  ),
)
