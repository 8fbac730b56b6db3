auth_needs = [config, dependency('cjose'), dependency('libcrypt')]

auth = declare_dependency(
  dependencies: auth_needs,
  link_with: static_library('auth',
    'htpasswd.c', 'jwks.c', 'jwt.c', 'key_cache.c', 'oidc.c', 'scope.c', 'throttle.c', 'token.c',
    dependencies: auth_needs,
  ),
)
