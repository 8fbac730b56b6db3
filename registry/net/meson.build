net_needs = [common, config, dependency('libssl', version: '>=3.0')]

net = declare_dependency(
  dependencies: net_needs,
  link_with: static_library('net',
    'acceptor.c', 'authority.c', 'certificate.c', 'client_certificate.c',
    'conn.c', 'identity.c', 'listener.c',
    'log_limit.c', 'names.c', 'net.c', 'service.c', 'stream.c', 'tls.c', 'workers.c',
    dependencies: net_needs,
  ),
)
