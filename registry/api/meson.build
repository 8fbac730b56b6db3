api_needs = [cache, net, dependency('libmicrohttpd', version: '>=0.9.75'), dependency('libcrypt')]

api = declare_dependency(
  dependencies: api_needs,
  link_with: static_library('api',
    'access.c', 'framing.c', 'health.c', 'htpasswd.c', 'lists.c', 'login.c', 'params.c', 'path.c',
    'pull.c', 'push.c', 'range.c', 'reply.c', 'request.c', 'routes.c', 'server.c', 'throttle.c',
    'token.c',
    'info.c', 'operator.c',
    dependencies: api_needs,
  ),
)
