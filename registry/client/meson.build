client_needs = [common, dependency('libcurl', version: '>=7.81'), dependency('libssl')]

client = declare_dependency(
  dependencies: client_needs,
  link_with: static_library('client',
    'address.c', 'connection.c', 'deadline.c', 'dial.c', 'http.c', 'program.c', 'proxy.c',
    'resolver.c', 'url.c',
    dependencies: client_needs,
  ),
)
