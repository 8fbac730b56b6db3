upstream_needs = [config, dependency('libcurl', version: '>=7.81'), dependency('libssl')]

upstream = declare_dependency(
  dependencies: upstream_needs,
  link_with: static_library('upstream',
    'address.c', 'call.c', 'challenge.c', 'connection.c', 'credentials.c', 'deadline.c', 'dial.c',
    'head.c', 'health.c', 'hop.c', 'http.c', 'login.c', 'login_backoff.c', 'program.c', 'proxy.c',
    'rate_limit.c', 'reply.c', 'request.c', 'resolver.c', 'stream.c', 'tokens.c', 'upstream.c',
    'url.c',
    'findings.c', 'probe.c',
    dependencies: upstream_needs,
  ),
)
