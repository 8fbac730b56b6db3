api_needs = [cache, net, dependency('libmicrohttpd', version: '>=0.9.75'), dependency('libcrypt')]

# The status page's files, as C strings. Meson reconfigures when a file that it has read changes.
page_files = configuration_data()
foreach name : ['status.html', 'status.css', 'status.js', 'status.svg']
  text = import('fs').read('page' / name)
  text = text.replace('\\', '\\\\').replace('"', '\\"').replace('?', '\\?').replace('\n', '\\n')
  page_files.set('PAGE_' + name.underscorify().to_upper(), '"' + text + '"')
endforeach
configure_file(output: 'page_files.h', configuration: page_files)

api = declare_dependency(
  dependencies: api_needs,
  link_with: static_library('api',
    'doctor.c',
    'access.c', 'body.c', 'framing.c', 'health.c', 'htpasswd.c', 'lists.c', 'login.c', 'params.c', 'path.c',
    'pull.c', 'push.c', 'range.c', 'reply.c', 'request.c', 'routes.c', 'server.c', 'throttle.c',
    'forwarded.c', 'scope.c', 'token.c', 'urls.c',
    'images.c', 'info.c', 'jobs.c', 'metrics.c', 'operator.c', 'status.c',
    dependencies: api_needs,
  ),
)
