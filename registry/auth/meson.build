auth_needs = [config, dependency('libcrypt')]

auth = declare_dependency(
  dependencies: auth_needs,
  link_with: static_library('auth',
    'htpasswd.c', 'scope.c', 'throttle.c', 'token.c',
    dependencies: auth_needs,
  ),
)
