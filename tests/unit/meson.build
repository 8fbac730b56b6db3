cmocka = dependency('cmocka', required: false)
if not cmocka.found()
  subdir_done()
endif

# One program per NAME_test.c, with the library that it tests.
units = {
  'api/request_parsers': api,
  'archive/tar_header': archive,
  'common/common': common,
  'common/manifest': common,
  'common/reference': common,
  'config/config': config,
  'config/config_values': config,
  'derive/split_plan': derive,
  'derive/variant': derive,
  'net/certificate': net,
  'net/service': net,
  'node/node': node,
  'origin/s3': origin,
  'origin/tracker': origin,
  'origin/upstream_logins': origin,
  'origin/upstream_replies': origin,
  'origin/upstream_routes': origin,
  'storage/store': storage,
}

foreach name, library : units
  test(name, executable(name.underscorify() + '_test', name + '_test.c',
    dependencies: [library, cmocka],
    c_args: '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
    build_by_default: false,
  ), timeout: 120)
endforeach
