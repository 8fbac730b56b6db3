api_needs = [auth, doctor, fleet, net, node, dependency('libmicrohttpd', version: '>=0.9.75')]

# The status page's files, as C strings. Meson reconfigures when a file that it has read changes.
page_files = ''
foreach name : [
  'status.html', 'status.css', 'status.js', 'status.svg',
  'status/disk.js', 'status/dom.js', 'status/format.js', 'status/health.js', 'status/image.js',
  'status/place.js', 'status/plot.js', 'status/rollout.js', 'status/server.js',
  'status/session.js', 'status/setup.js',
]
  text = import('fs').read('admin/page' / name)
  text = text.replace('\\', '\\\\').replace('"', '\\"').replace('?', '\\?').replace('\n', '\\n')
  page_files += '{ "/' + name + '", "' + text + '" }, '
endforeach
configure_file(output: 'page_files.h', configuration: {'PAGE_FILES': page_files})

api = declare_dependency(
  dependencies: api_needs,
  link_with: static_library('api',
    'access.c', 'body.c', 'forwarded.c', 'framing.c', 'imports.c', 'login.c', 'operator.c', 'path.c',
    'peers.c', 'reply.c', 'request.c', 'routes.c', 'server.c', 'urls.c',
    'admin/doctor.c', 'admin/health.c', 'admin/images.c',
    'admin/image_list.c', 'admin/info.c', 'admin/prune.c', 'admin/usage.c', 'admin/jobs.c',
    'admin/metrics.c', 'admin/page.c', 'admin/setup.c', 'admin/status.c',
    'admin/activity.c', 'pull_log.c',
    'v2/lists.c', 'v2/pull.c', 'v2/push.c', 'v2/range.c',
    dependencies: api_needs,
  ),
)
